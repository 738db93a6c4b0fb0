import pytest

import popxl


@pytest.fixture
def ir():
    """An Ir whose main graph is the current one."""
    with popxl.Ir().main_graph as main:
        yield main.ir
