"""The fixed sample of cases that CI runs."""

import pytest


def sampled(cases, every, start=0):
    """All the cases. Only one in `every` runs without `--whole`; an odd stride takes the two
    exporters in turns."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if index % every == start else pytest.mark.whole,
        )
        for index, case in enumerate(cases)
    ]
