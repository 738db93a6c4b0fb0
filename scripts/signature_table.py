"""Write `signatures.json`, the signatures of the standard operators, from the installed `onnx`."""

import json
from pathlib import Path

from onnx import defs

from benday.onnx_io.importer import schemas


def table():
    """A line for each operator, with its signature from each opset in which that changes."""
    operators = {}
    domains = {"": defs.onnx_opset_version(), defs.ONNX_ML_DOMAIN: defs.onnx_ml_opset_version()}
    standard = (each for each in defs.get_all_schemas_with_history() if each.domain in domains)
    for schema in sorted(standard, key=lambda each: (each.name, each.since_version)):
        name = ".".join(filter(None, (schema.domain, schema.name)))
        versions, signature = operators.setdefault(name, []), schemas.Signature.of(schema)
        if not versions or versions[-1][1:] != signature:
            versions.append((schema.since_version, *signature))
    lines = ",\n".join(f'"{name}": {json.dumps(x)}' for name, x in operators.items())
    return f'{{"domains": {json.dumps(domains)}, "operators": {{\n{lines}\n}}}}\n'


if __name__ == "__main__":
    Path(schemas.__file__).with_name("signatures.json").write_text(table())
