import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def released(ws, monkeypatch):
    """A workspace with copies of the released runs in its MUSTER_HOME, and of the corpus in its working folder."""
    shutil.copytree(HERE / "runs", ws.home / "runs")
    shutil.copytree(HERE / "corpus", ws.path, dirs_exist_ok=True)
    ws.env["MUSTER_CACHE"] = str(ws.home / "cache")
    monkeypatch.setenv("MUSTER_CACHE", ws.env["MUSTER_CACHE"])
    return ws
