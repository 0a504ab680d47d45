"""DeepSpeed-Chat's named sets, from a mock of the hub on the loopback address."""

import json

import pytest

from muster import data
from tests.data import small
from tests.data.small import END, cache_folder, prompt_folder, texts  # noqa: F401

pytestmark = pytest.mark.integration

ALL = {"split": "1,0,0"}


def publish(hub, name, files, configs=None):
    hub.publish({path: "\n".join(map(json.dumps, rows)).encode() for path, rows in files.items()}, configs)
    hub.alias = name


def test_a_named_set_on_the_hub_whose_eval_split_is_dev(server):
    files = {f"data/{split}00.jsonl": [{"question": split, "sentence": "so"}] for split in ("train", "dev", "test")}
    publish(server, "lmqg/qg_jaquad", files | {"qg_jaquad.py": []})
    tok = small.tokenizer()
    found = [texts(tok, each) for each in data.prompt_datasets(["lmqg/qg_jaquad"], tok, **ALL)]
    assert found == [[f" Human: {split} Assistant: so{END}"] for split in ("train", "dev")]


@pytest.mark.parametrize("card", [False, True])
def test_a_named_set_with_several_configurations_gives_each_row_once(card, server, tmp_path):
    name, tok = "Hello-SimpleAI/HC3-Chinese", small.tokenizer()
    rows = [{"question": f"问{n}", "human_answers": ["答", "no"]} for n in range(10)]
    files = {"all.jsonl": rows, "law.jsonl": rows[:4], "finance.jsonl": rows[4:]}
    configs = [{"config_name": path.removesuffix(".jsonl"), "data_files": path} for path in files]
    publish(server, name, files | {"HC3-Chinese.py": []}, configs if card else None)
    train, valid = data.prompt_datasets(name, tok, **ALL)
    assert sorted(texts(tok, train) + texts(tok, valid)) == [f" Human: 问{n} Assistant: 答{END}" for n in range(10)]
    # It has no rejected answers, and in step 2 only adds nothing to the other sets.
    assert len(data.prompt_datasets([name, prompt_folder(tmp_path / "more")], tok, phase=2)[0]) == 12
