"""Running a script with Benday in place of ONNX Runtime."""

from __future__ import annotations

import os
import runpy
import sys

from benday.onnxruntime import install

_USAGE = """usage: python -m benday.onnxruntime SCRIPT [ARGS...]
       python -m benday.onnxruntime -m MODULE [ARGS...]

Runs a Python program in which `import onnxruntime` gives Benday."""


def main(arguments: list[str]) -> int:
    match arguments:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", module, *rest]:
            sys.argv[:] = [module, *rest]
            install()
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if os.path.exists(script):
            sys.argv[:] = arguments
            # Python has put the working folder where it would have put the script's.
            if not sys.flags.safe_path:
                sys.path[0] = os.path.dirname(os.path.realpath(script))
            install()
            runpy.run_path(os.path.abspath(script), run_name="__main__")
        case _:
            problem = f"there is no script {arguments[0]!r}\n" if arguments else ""
            print(problem + _USAGE, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
