import pytest

from benday import compiler


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BENDAY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def planned(monkeypatch):
    """Grows by one whenever the compiler runs."""
    calls, prepare = [], compiler.prepare
    monkeypatch.setattr(
        compiler, "prepare", lambda *given, **how: calls.append(1) or prepare(*given, **how)
    )
    return calls
