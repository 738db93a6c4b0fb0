"""Tries the last commit as users get it, each time from a new clone and in a new environment.

    python scripts/check_installs.py [clone] [wheel] [git] [readme]

The first three install Benday by the README's command, delete the clone, and run every command of
docs/command-line.md. `readme` follows the README from its top, but for `make test`.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALL_ROWS = {"clone": "The clone", "wheel": "A wheel", "git": "A git URL"}

WRITE_LANGUAGE_MODEL = """
from pathlib import Path
from text_folders import write_folder

write_folder(Path("smollm2"))
"""

CHECK_RESULTS = """
import subprocess
from pathlib import Path

import numpy as np
import onnx
import popart
import popxl
from text_folders import greedy

subprocess.run("benday run tuned.onnx --input x.npy --output logits.npy".split(), check=True)
weight = onnx.numpy_helper.to_array(onnx.load("tuned.onnx").graph.initializer[0])
np.testing.assert_allclose(np.load("logits.npy"), np.load("x.npy") @ weight, atol=1e-5)

data = np.load("data.npz")
assert np.mean((data["x"] @ weight).argmax(1) == data["labels"]) > 0.9

text = subprocess.check_output("benday generate smollm2 Once --max-new-tokens 8".split())
assert text.strip() == bytes(greedy(list(b"Once"), 8)), text

assert "MatMul" in Path("report.html").read_text("utf-8")
"""


def python_command(code: str) -> str:
    return f"python - <<'END'\n{code}END\n"


def page_commands(page: Path) -> str:
    """The page's blocks of shell and Python, in their order."""
    blocks = re.findall(r"(?ms)^```(sh|python)\n(.*?)^```$", page.read_text("utf-8"))
    return "".join(code if kind == "sh" else python_command(code) for kind, code in blocks)


def shell(commands: str, folder: Path, scratch: Path) -> None:
    """Runs them with nothing of the caller's Python environment, or of Benday's cache."""
    own = str(Path(sys.prefix, "bin")) if sys.prefix != sys.base_prefix else None
    environment = {
        **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        "PATH": os.pathsep.join(x for x in os.get_exec_path() if x != own),
        "BENDAY_CACHE_DIR": str(scratch / "cache"),
    }
    subprocess.run(["bash", "-evc", commands], cwd=folder, env=environment, check=True)


def follow_readme(clone: Path, scratch: Path) -> None:
    shell(re.sub(r"(?m)^make test\b.*", "", page_commands(clone / "README.md")), clone, scratch)
    changes = subprocess.check_output(["git", "status", "--porcelain"], cwd=clone, text=True)
    assert not changes, f"the README's commands leave files that git does not ignore:\n{changes}"


def install_and_use(way: str, clone: Path, scratch: Path) -> None:
    readme = (clone / "README.md").read_text("utf-8")
    (install,) = re.findall(rf"(?m)^\| {INSTALL_ROWS[way]}.*\| `(.*)` \|$", readme)
    sources = [x.relative_to(clone / "src") for x in (clone / "src").rglob("*") if x.is_file()]
    activate = ". ../environment/bin/activate"
    shell(f"python3 -m venv ../environment\n{activate}\n{install}", clone, scratch)

    (packages,) = scratch.glob("environment/lib/*/site-packages")
    missing = [str(x) for x in sources if not (packages / x).exists()]
    assert not missing, f"not packaged: {missing}"

    work = scratch / "work"
    work.mkdir()
    shutil.copy(clone / "tests/support/text_folders.py", work)
    commands = [
        activate,
        "pip install --quiet 'benday[text]'",
        python_command(WRITE_LANGUAGE_MODEL),
        page_commands(clone / "docs/command-line.md"),
        python_command(CHECK_RESULTS),
    ]
    shutil.rmtree(clone)
    shell("\n".join(commands), work, scratch)


def main() -> None:
    known = [*INSTALL_ROWS, "readme"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ways", nargs="*", help=f"some of {', '.join(known)}; by default all")
    ways = parser.parse_args().ways or known
    if unknown := set(ways) - set(known):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    for way in ways:
        with tempfile.TemporaryDirectory() as folder:
            scratch, clone = Path(folder), Path(folder, "clone")
            subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
            if way == "readme":
                follow_readme(clone, scratch)
            else:
                install_and_use(way, clone, scratch)
        print(f"{way}: passed", flush=True)


if __name__ == "__main__":
    main()
