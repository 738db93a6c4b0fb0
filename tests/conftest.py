import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from benday import compiler
from benday.passes.verifier import faults

# The same examples on every run, and no deadline: the first example pays for compilation.
settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Background jobs ignore SIGINT and `nohup` ignores SIGHUP. Child processes inherit that, but not a
# handler, and the tests that stop a run by a signal would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run every case, not only CI's sample")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole"):
        left_out = [item for item in items if item.get_closest_marker("whole")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache; child processes inherit this one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENDAY_CACHE_DIR", str(tmp_path_factory.mktemp("code-cache")))
        yield


def verify(stage, state):
    assert faults(stage, state) == [], f"after {stage}"


@pytest.fixture(scope="session", autouse=True)
def verified_stages():
    """Every compilation in the tests' own process is verified after each of its stages."""
    compiler.observers.append(verify)
    yield
    compiler.observers.remove(verify)
