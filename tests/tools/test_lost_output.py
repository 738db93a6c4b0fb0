"""A command whose output has nowhere to go says so in two lines."""

import os
import subprocess
import sys

import pytest

full_disk = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has it")


def command(arguments, stdout, stderr=subprocess.PIPE, unbuffered=""):
    return subprocess.run(
        [sys.executable, "-m", "benday", *arguments.split()],
        stdout=stdout,
        stderr=stderr,
        text=True,
        env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
    )


def assert_two_lines(done, cause):
    message, hint = done.stderr.splitlines()
    assert message == f"InputError: cannot write the standard output: {cause}"
    assert (hint[:5], done.returncode) == ("hint:", 1)


@full_disk
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", ["cache", "cache --json", "--help"])
def test_a_full_disk(arguments, unbuffered):
    with open("/dev/full", "w") as full:
        assert_two_lines(command(arguments, full, unbuffered=unbuffered), "No space left on device")


@full_disk
def test_a_full_disk_for_the_error_too():
    with open("/dev/full", "w") as full:
        assert command("cache", full, full).returncode == 1


def test_a_pipe_that_nobody_reads():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert_two_lines(command("cache", pipe), "Broken pipe")
