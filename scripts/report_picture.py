"""Renew docs/images/report.png, on a quiet machine: `python scripts/report_picture.py MODEL`."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

from browser import open_browser  # noqa: E402

with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    page = Path(folder, "report.html")
    subprocess.run(
        [sys.executable, "-m", "benday", "report", *sys.argv[1:], "-o", page], check=True
    )
    with open_browser(Path(folder, "profile")) as tab:
        tab.open(page, width=1280)
        if doubt := tab.text("#doubt"):
            print(doubt)
        name = tab.text("#alive > li:first-child .name")
        tab.press("/")
        tab.type(name)
        bottom = "document.getElementById('answer-section').getBoundingClientRect().bottom"
        height = round(tab.evaluate(f"document.activeElement.blur(), scrollY + {bottom}")) + 14
        (ROOT / "docs" / "images" / "report.png").write_bytes(tab.screenshot(height))
