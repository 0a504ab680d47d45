"""Loader states that the released version saved for prompts and chats."""

import json
from pathlib import Path

import pytest

from muster import data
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


def test_other_rows_are_still_refused(tmp_path):
    with pytest.raises(data.DataError, match="saved with a different dataset"):
        prompt_cases.loader(tmp_path, "doubled EOS", first=1).load_state_dict(STATES["doubled EOS"])
