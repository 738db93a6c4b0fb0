"""The names and signatures that the manual shows, which released programs rely on.

After an addition, renew `signatures.txt` with `python tests/manual/test_signatures.py`. A line that
changes in any other way breaks programs, and needs an upgrade step in `CHANGELOG.md`.
"""

import ast
import inspect
import re
from pathlib import Path

import benday
from benday.cpu import jit

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("signatures.txt")


def spelled(name, value):
    is_ours = getattr(value, "__module__", "").startswith("benday")
    if not (is_ours and callable(value)) or (inspect.isclass(value) and name.count(".") > 1):
        return name
    bare = [x.replace(annotation=x.empty) for x in inspect.signature(value).parameters.values()]
    return name + str(inspect.Signature([x for x in bare if x.name != "self"]))


def of_the_torch_module():
    """Read from the source, since this suite runs without PyTorch."""
    tree = ast.parse((ROOT / "src" / "benday" / "torch" / "module.py").read_text("utf-8"))
    (module,) = (x for x in tree.body if getattr(x, "name", "") == "Module")
    methods = {x.name: x.args for x in module.body if isinstance(x, ast.FunctionDef)}
    for method, suffix in {"__init__": "", "save": ".save"}.items():
        for node in ast.walk(methods[method]):
            node.annotation = None
        yield f"benday.torch.Module{suffix}({ast.unparse(methods[method]).removeprefix('self, ')})"


def signatures():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    manual = manual.replace((ROOT / "docs" / "architecture.md").read_text("utf-8"), "")
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))))
    lines = [spelled("benday.cpu.jit.assembly", jit.assembly), *of_the_torch_module()]
    for name in benday.__all__:
        value = getattr(benday, name)
        lines.append(spelled(f"benday.{name}", value))
        if inspect.ismodule(value) or (inspect.isclass(value) and value.__module__ != "builtins"):
            inherited = dir(list) if inspect.isclass(value) and issubclass(value, list) else ()
            own = shown.intersection(dir(value)).difference(inherited)
            members = getattr(value, "__all__", None) or own
            lines += [
                spelled(f"benday.{name}.{member}", getattr(value, member))
                for member in members
                if not member.startswith("_") and not inspect.ismodule(getattr(value, member))
            ]
    return sorted(lines)


def test_the_manual_s_names_keep_their_signatures():
    assert signatures() == RECORD.read_text("utf-8").splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(signatures()) + "\n", "utf-8")
