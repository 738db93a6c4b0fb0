"""PyTorch is optional."""

import subprocess
import sys


def output_of(code):
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout


def test_the_public_names_do_not_import_it():
    assert output_of("import sys\nfrom benday import *\nprint('torch' in sys.modules)") == "False\n"


def test_the_module_names_the_extra_that_it_needs():
    assert "install benday[torch]" in output_of("""
import sys
sys.modules["torch"] = None
try:
    import benday.torch
except ImportError as error:
    print(error)
""")
