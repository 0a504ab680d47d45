from pathlib import Path

import pytest
from huggingface_hub import HfFileSystem, constants

from tests.data.corpora import Site
from tests.data.hub_server import Server

# Real samples, and the output of Megatron and DeepSpeed-Chat, which cannot be distributed with the project.
SHARED = Path(__file__).resolve().parents[3] / "shared"


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def _shared(name):
    """Return a folder of outside data. Skip only if there is no such data at all: a missing part is a failure."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    folder = SHARED / "data" / name
    assert folder.is_dir(), f"{SHARED} exists, but has no data/{name}"
    return folder


@pytest.fixture(scope="session")
def golden():
    return _shared("golden")


@pytest.fixture(scope="session")
def real():
    return _shared("real")


@pytest.fixture
def site(ws):
    return Site(ws)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Start a mock of the Hub, and point the Hub's client at it."""
    import datasets

    server = Server()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The client reads HF_ENDPOINT and the like only when it is imported.
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    HfFileSystem.clear_instance_cache()
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    yield server
    server.stop()
