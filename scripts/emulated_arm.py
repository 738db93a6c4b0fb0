"""Builds a Python for aarch64 that qemu runs on x86-64, with Benday's dependencies.

    python scripts/emulated_arm.py FOLDER
    PYTHONPATH=src FOLDER/neoverse-n1 -m pytest tests/cpu

It needs Debian 12's apt, but not root, and it installs nothing outside FOLDER.
"""

import getpass
import re
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
FOR_TESTS = {"hypothesis", "onnx", "onnxruntime", "pillow", "pytest", "tokenizers"}
"""The part of the `test` extra that the kernels' and the operators' tests import."""

N1_FEATURES = "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimdrdm lrcpc asimddp"
PROCESSORS = {
    # qemu's name for it, Arm's part number, and Linux's names of its extensions.
    "neoverse-n1": ("neoverse-n1", "0xd0c", N1_FEATURES),
    # qemu 7 has no V1, and its own pointer authentication is far quicker than Arm's.
    "neoverse-v1": ("max,sve256=on,pauth-impdef=on", "0xd40", f"{N1_FEATURES} sve i8mm bf16"),
}


def unpack(packages: list[str], architecture: str, destination: Path) -> None:
    """Debian's packages and all that they depend on: this apt believes that none is installed."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        state = Path(scratch)
        (state / "lists" / "partial").mkdir(parents=True)
        (state / "status").touch()
        settings = {
            "Dir::State::lists": state / "lists",
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "Dir::Cache::archives": state,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": getpass.getuser(),
            "Acquire::Languages": "none",
            "Debug::NoLocking": "true",
        }
        # Other sources have nothing to add, and one that does not answer would hold apt up.
        if (debian := Path("/etc/apt/sources.list.d/debian.sources")).exists():
            settings |= {"Dir::Etc::sourcelist": debian, "Dir::Etc::sourceparts": "-"}
        apt = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--download-only", *packages], check=True)
        for archive in state.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, destination], check=True)


def install_wheels(version: str, destination: Path) -> None:
    tests = PROJECT["optional-dependencies"]["test"]
    wanted = [line for line in tests if re.split(r"[^\w-]", line)[0] in FOR_TESTS]
    # pip takes each tag literally. Debian 12 has glibc 2.36.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 37))]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-compile"]
    command += ["--only-binary=:all:", "--no-warn-conflicts", f"--target={destination}"]
    command += [f"--python-version={version}", *(f"--platform={tag}_aarch64" for tag in tags)]
    subprocess.run([*command, *PROJECT["dependencies"], *wanted], check=True)


def write_launcher(folder: Path, name: str) -> None:
    model, part, features = PROCESSORS[name]
    launcher, root, overlay = folder / name, folder / "root", folder / "overlays" / name
    # qemu looks for each file in the overlay first. LLVM reads the processor from /proc/cpuinfo.
    (overlay / "proc").mkdir(parents=True, exist_ok=True)
    (overlay / "proc" / "cpuinfo").write_text(
        f"processor\t: 0\nFeatures\t: {features}\nCPU implementer\t: 0x41\nCPU part\t: {part}\n"
    )
    (overlay / "lib").unlink(missing_ok=True)
    (overlay / "lib").symlink_to(root / "lib")
    command = [folder / "qemu/usr/bin/qemu-aarch64-static", "-cpu", model, "-L", overlay]
    # As `sys.executable`, the launcher also starts the child processes.
    command += ["-0", launcher]
    for setting in (
        f"LD_LIBRARY_PATH={root}/usr/lib/aarch64-linux-gnu",
        f"PYTHONHOME={root}/usr",
        f"PYTHONPYCACHEPREFIX={folder}/bytecode",
        "OPENBLAS_NUM_THREADS=1",
    ):
        command += ["-E", setting]
    command += ["-U", "OPENBLAS_CORETYPE", "-U", "OPENBLAS_L2_SIZE"]
    command += ["-U", "PYTHONDONTWRITEBYTECODE", root / "usr/bin/python3"]
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n')
    launcher.chmod(0o755)


def build(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    unpack(["qemu-user-static"], "amd64", folder / "qemu")
    unpack(["python3", "libstdc++6"], "arm64", folder / "root")
    version = (folder / "root/usr/bin/python3").resolve().name.removeprefix("python")
    install_wheels(version, folder / "root/usr/lib/python3/dist-packages")
    for name in PROCESSORS:
        write_launcher(folder, name)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build(Path(sys.argv[1]).resolve())
