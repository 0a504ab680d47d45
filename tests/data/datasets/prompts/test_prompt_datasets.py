"""`prompt_datasets` and the drop-in, against DeepSpeed-Chat's real output and transformers' own tokenising."""

import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from muster import data
from muster.data.datasets.prompts.known_datasets import KNOWN_DATASETS
from muster.data.datasets.prompts.selection import phase_rows
from tests.data import small
from tests.data.small import END, cache_folder, preferences, prompt_folder, texts, write  # noqa: F401

ALL = {"split": "1,0,0"}


def save_to_disk(folder, splits):
    import datasets

    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(folder)


def save_parquet(folder, splits):
    (folder / "data").mkdir(parents=True)
    for name, rows in splits.items():
        pq.write_table(pa.Table.from_pylist(rows), folder / "data" / f"{name}-00000-of-00001.parquet")


def save_json(folder, splits):
    folder.mkdir(parents=True)
    for name, rows in splits.items():
        (folder / f"{name}.json").write_text(json.dumps(rows, indent=1))


@pytest.fixture(scope="module")
def sets(golden, tmp_path_factory):
    root, paths = tmp_path_factory.mktemp("sets"), {}
    for number, (name, splits) in enumerate(json.loads((golden / "dschat_rows.json").read_text()).items()):
        paths[name] = root / name.replace("local/jsonfile", "anywhere")
        (save_json, save_to_disk, save_parquet)[number % 3](paths[name], splits)
    return paths


def drop_in(paths, tok, phase, length, split="2,4,4", **options):
    return data.create_prompt_dataset(0, list(map(str, paths)), split, "unused", phase, 1234, tok, length, **options)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["step1_all", "step1_single", "step1_sft_only", "step2_all"])
def test_golden_cases(name, golden, sets):
    case = next(each for each in json.loads((golden / "dschat_cases.json").read_text()) if each["name"] == name)
    arrays, tok = np.load(golden / "dschat_cases.npz"), small.from_hub("openai-community/gpt2")
    tok.pad_token = tok.eos_token
    paths, extras = ([sets[each] for each in case[key]] for key in ("data_path", "sft_only_data_path"))
    phase, length = case["phase"], case["max_seq_len"]
    padded = drop_in(paths, tok, phase, length, sft_only_data_path=extras)
    plain = data.prompt_datasets(paths, tok, phase=phase, max_seq_len=length, sft_only=extras, end_token=tok.eos_token)
    for side, theirs, ours in zip(("train", "eval"), padded, plain, strict=True):
        want = {key.split(".")[2]: arrays[key] for key in arrays if key.startswith(f"{name}.{side}.")}
        if phase == 1:
            got = {field: torch.stack([item[field] for item in theirs]) for field in theirs[0]}
            ragged = {"input_ids": ("input_ids", "attention_mask"), "labels": ("labels", "attention_mask")}
        else:  # as DeepSpeed-Chat's collator joins them
            fields = ("chosen_ids", "chosen_mask", "rejected_ids", "rejected_mask")
            got = {field: torch.cat([item[n] for item in theirs]) for n, field in enumerate(fields)}
            ragged = {"chosen_input_ids": fields[:2], "rejected_input_ids": fields[2:]}
        assert {field: value.tolist() for field, value in got.items()} == {k: v.tolist() for k, v in want.items()}
        assert {value.dtype for value in got.values()} == {torch.int64}
        for field, (ids, mask) in ragged.items():
            unpadded = [row[used == 1].tolist() for row, used in zip(want[ids], want[mask], strict=True)]
            assert [item[field].tolist() for item in ours] == unpadded


def test_golden_splits(golden):
    for case in json.loads((golden / "dschat_splits.json").read_text()):
        shares = [float(each) for each in case["data_split"].split(",")]
        found = [phase_rows(case["size"], shares, n, case["seed"]).tolist() for n in range(len(shares))]
        assert found == case["rows_per_phase"]


def test_the_phases_divide_numpys_legacy_shuffle_and_the_first_absorbs_the_rounding():
    order = np.random.RandomState(1234).permutation(11).tolist()
    assert [phase_rows(11, [2, 4, 4], phase, 1234).tolist() for phase in range(3)] == [order[:3], order[3:7], order[7:]]


ASKED = " Human: Q Assistant:"
PLAIN = {"prompt": "Q", "chosen": "A", "rejected": "B"}
PASSAGES = {"query": "Q", "positive_passages": [{"text": "A"}], "negative_passages": [{"text": "B"}]}
WEBGPT = {"question": {"full_text": "Q"}, "answer_0": "B", "answer_1": "A [1]", "score_0": -1, "score_1": 1}
# A row of each dataset, and its prompt, the text before an answer, and its chosen and rejected answers.
KNOWN_ROWS = {
    "Dahoas/rm-static": (PLAIN, ("Q", "Q", "A", "B")),
    "Dahoas/full-hh-rlhf": (PLAIN, ("Q", "Q", "A", "B")),
    "Dahoas/synthetic-instruct-gptj-pairwise": (PLAIN, (ASKED, ASKED, " A", " B")),
    "yitingxie/rlhf-reward-datasets": (PLAIN, ("QAssistant:", "Q", "A", "B")),
    "openai/webgpt_comparisons": (WEBGPT, (ASKED, ASKED, " A", " B")),
    "stanfordnlp/SHP": (
        {"history": "Q", "human_ref_A": "B", "human_ref_B": "A", "labels": 0},
        (ASKED, ASKED, " A", " B"),
    ),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": (
        {"prompt": " USER: Q ASSISTANT:", "label": "A"},
        (ASKED, ASKED, " A", None),
    ),
    "wangrui6/Zhihu-KOL": ({"INSTRUCTION": "Q", "RESPONSE": "A"}, (ASKED, ASKED, " A", None)),
    "Cohere/miracl-zh-queries-22-12": (PASSAGES, (ASKED, ASKED, " A", " B")),
    "Cohere/miracl-ja-queries-22-12": (PASSAGES, (ASKED, ASKED, " A", " B")),
    "Hello-SimpleAI/HC3-Chinese": ({"question": "Q", "human_answers": ["A", "B"]}, (ASKED, ASKED, " A", None)),
    "mkqa-Chinese": ({"queries": {"zh_cn": "Q"}, "answers": {"zh_cn": [{"text": "A"}]}}, (ASKED, ASKED, " A", None)),
    "mkqa-Japanese": ({"queries": {"ja": "Q"}, "answers": {"ja": [{"text": "A"}]}}, (ASKED, ASKED, " A", None)),
    "lmqg/qg_jaquad": ({"question": "Q", "sentence": "A"}, (ASKED, ASKED, " A", None)),
    "lmqg/qag_jaquad": ({"questions": ["Q", "R"], "paragraph": "A"}, (ASKED, ASKED, " A", None)),
}


@pytest.mark.parametrize("name", KNOWN_DATASETS)
def test_a_row_of_each_known_dataset(name):
    row, expected = KNOWN_ROWS[name]
    assert set(KNOWN_DATASETS[name].columns) == set(row)
    assert KNOWN_DATASETS[name].read(row) == expected


def test_phase_2_gives_both_answers_unpadded_or_in_deepspeed_chats_layout(tmp_path):
    tok = small.tokenizer()
    tok.pad_token = END
    rows = [preferences()[n] for n in phase_rows(30, [2, 4, 4], 1, 1234)]
    train, _ = data.prompt_datasets(prompt_folder(tmp_path), tok, phase=2)
    for side in ("chosen", "rejected"):
        assert texts(tok, train, f"{side}_input_ids") == [f" {row['prompt']} {row[side]}{END}" for row in rows]
    padded, _ = drop_in([tmp_path], tok, 2, 64, end_of_conversation_token=END)
    chosen, chosen_mask, rejected, rejected_mask = padded[0]
    assert chosen.shape == rejected.shape == (1, 64)
    assert chosen[chosen_mask == 1].tolist() == train[0]["chosen_input_ids"].tolist()
    assert rejected[rejected_mask == 1].tolist() == train[0]["rejected_input_ids"].tolist()


def test_local_jsonfile_in_a_checkout(tmp_path, monkeypatch):
    with pytest.raises(data.DataError, match="pass the directory that holds them"):
        data.prompt_datasets("local/jsonfile", small.tokenizer())
    folder = prompt_folder(tmp_path / "chat" / "data")
    write(folder / "train_old.json", [{"prompt": "not", "chosen": "this"}])
    monkeypatch.setattr(sys, "argv", [str(tmp_path / "chat/training/step1/main.py")])
    train, valid = data.prompt_datasets("local/jsonfile", small.tokenizer(), **ALL)
    assert len(train) == len(valid) == 30


@pytest.mark.parametrize("side", ["right", "left"])
def test_added_tokens_bos_eos_and_truncation_are_as_in_transformers(side, tmp_path):
    tok = small.tokenizer(wraps=True)
    tok.add_special_tokens({"pad_token": "[PAD]", "additional_special_tokens": ["<eot>"]})
    tok.padding_side = side
    train, _ = drop_in([prompt_folder(tmp_path)], tok, 1, 12, "1,0,0", end_of_conversation_token="<eot>")
    rows = [preferences()[n] for n in phase_rows(30, [1, 0, 0], 0, 1234)]
    whole = [f" {row['prompt']} {row['chosen']}<eot>" for row in rows]
    want = tok(whole, max_length=12, padding="max_length", truncation=True)
    assert [item["input_ids"].tolist() for item in train] == want["input_ids"]
    assert [item["attention_mask"].tolist() for item in train] == want["attention_mask"]
    assert 0 < train.cut_off == sum(len(ids) > 12 for ids in tok(whole)["input_ids"]) < 30
    assert any(tok.pad_token_id in ids for ids in want["input_ids"])


def test_phase_3_keeps_the_prompts_that_fit(tmp_path, capsys):
    tok = small.tokenizer(wraps=True)
    tok.pad_token = END
    asked = [tok(" " + preferences()[n]["prompt"])["input_ids"] for n in phase_rows(30, [2, 4, 4], 2, 1234)]
    fitting = [ids for ids in asked if len(ids) <= 8]
    train, _ = data.prompt_datasets(prompt_folder(tmp_path), tok, phase=3, max_seq_len=8)
    assert [item["input_ids"].tolist() for item in train] == fitting
    assert train.dropped == {"prompt longer than 8 tokens": len(asked) - len(fitting)}
    assert "prompt longer than 8 tokens" in capsys.readouterr().err
    items = [(ids.tolist(), mask.tolist(), pad) for ids, mask, pad in drop_in([tmp_path], tok, 3, 8)[0]]
    assert items == [(ids[::-1], [1] * len(ids), 1) for ids in fitting]


def test_answers_only(tmp_path, capsys):
    tok, folder = small.tokenizer(), prompt_folder(tmp_path)
    rows = [preferences()[n] for n in phase_rows(30, [1, 0, 0], 0, 1234)]
    train, _ = data.prompt_datasets(folder, tok, answers_only=True, **ALL)
    assert texts(tok, train, "labels") == [f" {row['chosen']}{END}" for row in rows]
    assert train.cut_off == 0

    sizes = [(len(tok.encode(" " + row["prompt"])), len(item["labels"])) for row, item in zip(rows, train, strict=True)]
    short, _ = data.prompt_datasets(folder, tok, answers_only=True, max_seq_len=8, **ALL)
    assert short.dropped == {"no answer within 8 tokens": sum(prompt >= 8 for prompt, _ in sizes)}
    assert short.cut_off == sum(prompt < 8 < whole for prompt, whole in sizes)
    assert all((item["labels"] >= 0).any() for item in short)
    assert f"truncated at 8 tokens in {short.cut_off} of {len(short)} rows" in capsys.readouterr().err


def test_rows_that_lack_a_field_keep_their_place_in_the_split_and_eval_may_be_empty(tmp_path):
    rows, tok = preferences(), small.tokenizer()
    chosen = phase_rows(30, [2, 4, 4], 0, 1234).tolist()
    rows[chosen[0]]["chosen"] = rows[chosen[1]]["prompt"] = None
    del rows[chosen[2]]["prompt"], rows[chosen[3]]["rejected"], rows[0]["chosen"]
    train, valid = data.prompt_datasets(prompt_folder(tmp_path, rows, []), tok)
    assert texts(tok, train) == [f" {rows[n]['prompt']} {rows[n]['chosen']}{END}" for n in chosen[3:]]
    assert train.dropped == {"a field is missing": 3}
    assert list(valid) == list(data.pack(valid, 64)) == []


def test_an_edit_is_noticed_and_named(tmp_path, capsys):
    rows, tok = preferences(11), small.tokenizer()
    path = write(tmp_path / "rows.jsonl", rows)
    before, held_out = data.prompt_datasets(path, tok, **ALL)
    assert (len(before), len(held_out)) == (10, 1)
    write(path, [row | {"chosen": row["chosen"].upper()} for row in rows])
    after, _ = data.prompt_datasets(path, tok, **ALL)
    assert f"again: {path} changed" in capsys.readouterr().err
    assert all("GOOD" in text for text in texts(tok, after))


def test_other_columns(tmp_path):
    path, tok = write(tmp_path / "a.jsonl", [{"question": "why", "answer": "so"}] * 10), small.tokenizer()
    with pytest.raises(data.DataError, match=r"(?s)its columns are: question, answer.*columns="):
        data.prompt_datasets(path, tok)
    train, _ = data.prompt_datasets(path, tok, columns=("question", "answer"), **ALL)
    assert texts(tok, train) == [f" why so{END}"] * 9


def test_a_malformed_row_is_named_or_skipped(tmp_path):
    path = write(tmp_path / "a.jsonl", [[1], *preferences(10), {"prompt": "a", "chosen": 4}])
    with pytest.raises(data.DataError, match=r"a\.jsonl:1: not a JSON object"):
        data.prompt_datasets(path, small.tokenizer())
    assert sum(map(len, data.prompt_datasets(path, small.tokenizer(), skip_malformed=True, **ALL))) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "2;4;4"}, "cannot parse the split"),
        ({"split": "1,nan,1"}, "cannot parse the split"),
        ({"split": "1", "phase": 2}, "cannot parse the split"),
        ({"phase": 4}, "phase must be"),
        ({"columns": "prompt"}, "needs a column for each of: prompt, chosen"),
    ],
)
def test_bad_arguments(options, message, tmp_path):
    with pytest.raises(data.DataError, match=message):
        data.prompt_datasets(prompt_folder(tmp_path), small.tokenizer(), **options)


def test_an_empty_cell_is_a_missing_field(tmp_path):
    (tmp_path / "train.csv").write_text("prompt,chosen\nwhy,so\nhow,\n")
    (tmp_path / "eval.csv").write_text("question,answer\nwhy,so\n")
    with pytest.raises(data.DataError, match=r"(?s)eval.csv has no column 'prompt'.*--columns"):
        data.prompt_datasets(tmp_path, small.tokenizer(), **ALL)
    (tmp_path / "eval.csv").write_text("prompt,chosen\n")
    train, _ = data.prompt_datasets(tmp_path, small.tokenizer(), **ALL)
    assert (texts(small.tokenizer(), train), train.dropped) == ([f" why so{END}"], {"a field is missing": 1})
