"""Write `signatures.json`, the signatures of the standard operators, from the installed `onnx`."""

import json
from pathlib import Path

from onnx import defs

from benday.onnx_io.importer import schemas


def table():
    """A line for each operator, with its signature from each opset in which that changes."""
    operators = {}
    standard = (each for each in defs.get_all_schemas_with_history() if not each.domain)
    for schema in sorted(standard, key=lambda each: (each.name, each.since_version)):
        versions, signature = operators.setdefault(schema.name, []), schemas.Signature.of(schema)
        if not versions or versions[-1][1:] != signature:
            versions.append((schema.since_version, *signature))
    lines = ",\n".join(f'"{name}": {json.dumps(x)}' for name, x in operators.items())
    return f'{{"opset": {defs.onnx_opset_version()}, "operators": {{\n{lines}\n}}}}\n'


if __name__ == "__main__":
    Path(schemas.__file__).with_name("signatures.json").write_text(table())
