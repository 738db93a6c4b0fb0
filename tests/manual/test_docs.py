"""The manual's code runs, its links lead somewhere, and its API page leaves no name out."""

import re
import shlex
from pathlib import Path

import pytest

import benday
from benday.tools.app import app
from commands import benday_command
from text_folders import write_folder

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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
    # The manual makes this folder from a download.
    write_folder(Path("smollm2"))
    namespace = {"__name__": "__main__"}
    for line, code in blocks(page, "python"):
        # The padding makes a traceback point into the page.
        exec(compile("\n" * line + code, page, "exec"), namespace)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page != RECIPES],
    ids=lambda page: page.name,
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    if page.name == "gpu.md":
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    run_python(page)


@pytest.mark.parametrize("name", ["README.md", "docs/command-line.md"])
def test_command_lines_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    run_python(ROOT / name)
    script = "".join(code for _, code in blocks(ROOT / name, "sh")).replace("\\\n", "")
    commands = [shlex.split(x, comments=True) for x in re.findall(r"(?m)^benday (.*)", script)]
    assert len({command[0] for command in commands}) == len(app.registered_commands)
    for command in commands:
        outcome = benday_command(*command)
        assert outcome.status == 0, (command, outcome.err)


def test_the_readme_activates_the_environment_before_it_uses_it():
    lines = "".join(code for _, code in blocks(PAGES[0], "sh")).splitlines()
    commands = [shlex.split(line, comments=True) for line in lines]
    assert next(x for x in commands if x[0] != "make") == [".", ".venv/bin/activate"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "code", BLOCK.sub("", page.read_text("utf-8")))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_api_page_has_every_public_name():
    quoted = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / "api.md").read_text("utf-8")))
    members = [*dir(benday.InferenceSession), *dir(benday.TrainingSession), *dir(benday.Options)]
    public = {*benday.__all__, *benday.ops.__all__, *(x for x in members if x[0] != "_")}
    assert public - set(re.findall(r"\w+", quoted)) == set()
