"""The page's programs compile by its own commands, and print the product's last row."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from test_docs import ROOT, blocks, run_python

PAGE = ROOT / "docs/c-library.md"


@pytest.mark.parametrize(
    ("title", "language", "tool"),
    [("C", "c", "cc"), ("C++", "c", "c++"), ("CMake", "c", "cmake"), ("Rust", "rust", "rustc")],
)
def test_programs_link_and_run(title, language, tool, tmp_path, monkeypatch):
    if not shutil.which(tool):
        pytest.skip(f"it needs {tool}")
    monkeypatch.chdir(tmp_path)
    run_python(PAGE)
    (row,) = (x for x in PAGE.read_text().splitlines() if x.startswith(f"| {title} | `"))
    lines, ((_, source),) = re.findall("`(.*?)`", row), blocks(PAGE, language)
    for name in ("main.c", "main.cpp", "main.rs"):
        Path(name).write_text(source)
    command = f"{lines[0]} -o app"
    if title == "CMake":
        start = (
            "cmake_minimum_required(VERSION 3.10)",
            "project(app C)",
            "add_executable(app main.c)",
        )
        Path("CMakeLists.txt").write_text("\n".join([*start, *lines]))
        command = "cmake . && cmake --build ."
    subprocess.run(command, shell=True, check=True)
    assert subprocess.check_output(["./app"]) == b"4 6\n"
