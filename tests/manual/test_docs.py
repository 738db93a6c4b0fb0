"""The manual's code runs, its links lead somewhere, and its API page leaves no name out."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

import benday
from benday.tools.app import app
from commands import benday_command
from text_folders import write_folder

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
COMMAND_LINE = ROOT / "docs" / "command-line.md"
RECIPES = ROOT / "docs" / "recipes.md"
"""Its code downloads models, so test_recipes.py runs it."""
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    """The line of each block that should run, and its code."""
    text = page.read_text("utf-8")
    return [
        (text.count("\n", 0, match.start(3)), match[3])
        for match in BLOCK.finditer(text)
        if not match[1] and match[2] == language
    ]


def run_python(page):
    namespace = {"__name__": "__main__"}
    for line, code in blocks(page, "python"):
        # The padding makes a traceback point into the page.
        exec(compile("\n" * line + code, page, "exec"), namespace)


def command_lines(page):
    script = "".join(code for _, code in blocks(page, "sh")).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in script.splitlines()]


def run_commands(page):
    """Runs the page's lines that start with `benday`, and gives the names of those commands."""
    commands = [arguments for program, *arguments in command_lines(page) if program == "benday"]
    for command in commands:
        outcome = benday_command(*command)
        assert outcome.status == 0, (command, outcome.err)
    return {command[0] for command in commands}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page not in (COMMAND_LINE, RECIPES)],
    ids=lambda page: page.name,
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    if page.name == "gpu.md":
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    # The manual makes this folder from a download.
    write_folder(Path("smollm2"))
    run_python(page)


def test_every_command_is_shown_and_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    write_folder(Path("smollm2"))
    run_python(COMMAND_LINE)
    assert len(run_commands(COMMAND_LINE)) == len(app.registered_commands)


def test_the_readme_activates_the_environment_before_it_uses_it():
    commands = command_lines(README)
    assert next(x for x in commands if x[0] != "make") == [".", ".venv/bin/activate"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "code", BLOCK.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = README.read_text("utf-8")
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in readme] == []


def test_the_readme_lists_every_extra_that_is_for_users():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for_make = re.findall(r"\.venv/has-(\w+)", (ROOT / "Makefile").read_text())
    listed = re.findall(r"(?m)^\| `(\w+)` \|", README.read_text("utf-8"))
    assert set(listed) == extras.keys() - for_make


def test_the_manual_names_only_files_that_exist():
    tops = ("src", "tests", "scripts", "benchmarks", "examples")
    paths = [f"/{x.relative_to(ROOT).as_posix()}" for top in tops for x in (ROOT / top).rglob("*")]
    paths += [f"/{top}" for top in tops]
    not_ours = {"build/", "onnx/", "train.py"}
    missing = [
        (page.name, name)
        for page in PAGES
        for span in re.findall(r"`([^`\n]+)`", page.read_text("utf-8"))
        for name in set(re.findall(r"[\w/]+\.py\b|^[\w/]+/$", span)) - not_ours
        if not any(x.endswith("/" + name.rstrip("/")) for x in paths)
    ]
    assert missing == []


def test_the_api_page_has_every_public_name():
    quoted = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "api.md").read_text("utf-8")))
    members = [*dir(benday.InferenceSession), *dir(benday.TrainingSession), *dir(benday.Options)]
    public = {*benday.__all__, *benday.ops.__all__, *(x for x in members if x[0] != "_")}
    assert public - set(re.findall(r"\w+", quoted)) == set()
