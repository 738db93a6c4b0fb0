"""Tests of the files that real exporters write. `make test` leaves this folder out."""

import os

import pytest

os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture
def figure(request):
    """Records a measured figure. The run ends with the least and the greatest of each kind."""
    return lambda kind, value: request.node.user_properties.append((kind, float(value)))


def pytest_terminal_summary(terminalreporter):
    figures = {}
    for outcome in ("passed", "failed"):
        for report in terminalreporter.getreports(outcome):
            for kind, value in report.user_properties:
                figures.setdefault(kind, []).append((value, report.head_line))
    for kind, found in sorted(figures.items()):
        terminalreporter.write_line(f"{kind}, in {len(found)} cases:")
        for word, (value, case) in (("least", min(found)), ("greatest", max(found))):
            terminalreporter.write_line(f"  {word} {value:.4g} in {case}")
