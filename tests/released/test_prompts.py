"""Loader states that the released version saved for prompts and chats."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from muster import data
from muster.data.datasets.base import as_released
from muster.errors import UsageError
from tests.released import prompt_cases

STATES = json.loads((Path(__file__).parent / "prompts" / "states.json").read_text())

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MUSTER_CACHE", str(tmp_path_factory.getbasetemp() / "released-prompts"))


@pytest.mark.parametrize("name", prompt_cases.ROWS)
def test_a_state_resumes_with_a_notice_only_where_tokens_were_corrected(name, tmp_path, capsys):
    loader = prompt_cases.loader(tmp_path, name)
    loader.load_state_dict(STATES[name])
    assert len(list(loader)) == len(loader) - 1
    assert ("on the corrected tokens" in capsys.readouterr().err) != name.startswith("right")


def test_a_checkpoint_resumes_only_with_the_same_rows(tmp_path):
    from muster.training import resume
    from muster.training.config import CheckpointConfig

    state, said = STATES["doubled EOS"], []
    manifest = {"identity": {"data set": {"rows": state["size"], "fingerprint": state["data"]}}}

    def check(first):
        rows = prompt_cases.loader(tmp_path, "doubled EOS", first).dataset
        now, before = ({"rows": len(each), "fingerprint": each.fingerprint} for each in (rows, as_released(rows)))
        config = CheckpointConfig(tmp_path, {"data set": now}, 1, 1, released_data=lambda: before)
        resume.check_settings(
            resume.Start("out", manifest, weights_only=False), config, SimpleNamespace(notice=said.append)
        )

    check(0)
    assert "on the corrected tokens" in said[0]
    with pytest.raises(UsageError, match="the data set has changed"):
        check(1)


def test_other_rows_are_still_refused(tmp_path):
    with pytest.raises(data.DataError, match="saved with a different dataset"):
        prompt_cases.loader(tmp_path, "doubled EOS", first=1).load_state_dict(STATES["doubled EOS"])
