from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def _shared(name):
    if not (SHARED / name).is_dir():
        pytest.skip("needs ../shared")
    return SHARED / name


@pytest.fixture(scope="session")
def golden():
    return _shared("golden")


@pytest.fixture(scope="session")
def real():
    return _shared("real")


@pytest.fixture
def site(ws):
    from tests.data.corpora import Site

    return Site(ws)
