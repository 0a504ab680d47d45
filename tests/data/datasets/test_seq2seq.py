"""`pair_datasets`: WikiHow's layouts, their cleaning, and the two ways to split."""

import csv

import pytest

from muster import data
from tests.data import small
from tests.data.small import END, cache_folder, texts  # noqa: F401

BODY = " then wait a good while for it"
ROWS = [
    ("\nMix.,\nBake.", "How to Bake", 'Use "flour".\n\n,Example of text: ``Heat``.' + BODY),
    ("nan", "How to Count", "1.50 NA" + BODY),
    ("No body", "How to Skip", ""),
    ("A semicolon", "How to Skip", ";\n"),
    ("", "How to Skip", BODY),
    ("As long as the text", "How to Skip", "Nothing more to it."),
]
CLEAN = [("Use flour. Heat." + BODY, "Mix.Bake."), ("1.50 NA" + BODY, "nan")]


def save(path, header, rows, ending="\n"):
    with path.open("w", newline=ending) as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
    return path


def pairs(dataset):
    tok = small.tokenizer()
    return list(zip(texts(tok, dataset), texts(tok, dataset, "labels"), strict=True))


@pytest.fixture
def articles(tmp_path):
    rows = [(str(n % 200), f"How to {n % 200}", f"{n}{BODY}") for n in range(400)]
    return save(tmp_path / "wikihowAll.csv", ("headline", "title", "text"), rows)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("layout", ["headline,title,text", "overview,headline,text,sectionLabel,title"])
def test_wikihow(layout, ending, tmp_path, capsys):
    named = [dict(zip(("headline", "title", "text"), row, strict=True)) for row in ROWS]
    rows = [[row.get(column, "other") for column in layout.split(",")] for row in named]
    path = save(tmp_path / "wikihow.csv", layout.split(","), [rows[0], ["short", "row"], *rows[1:]], ending)
    train, valid, test = data.pair_datasets(path, small.tokenizer(), split="100")
    assert (pairs(train), valid, test) == (CLEAN, None, None)
    assert (
        train.dropped.items() > {"empty text": 2, "empty headline": 1, "headline nearly as long as its text": 1}.items()
    )
    assert "left out 5 rows" in capsys.readouterr().err


def test_a_short_row_is_an_error_in_other_files(tmp_path):
    path = save(tmp_path / "a.csv", ("a", "b", "c"), [("x", "y", "z"), ("x",)])
    with pytest.raises(data.DataError, match=r"a\.csv:3"):
        data.pair_datasets(path, small.tokenizer(), source="a", target="b")


def test_the_split_follows_the_title_alone(articles):
    found = [[int(target) for _, target in pairs(each)] for each in data.pair_datasets(articles, small.tokenizer())]
    assert sorted(n for split in found for n in set(split)) == list(range(200))
    assert sum(map(len, found)) == 400
    # Pinned: a change would move rows from train into a user's test set.
    assert [sorted(set(split)) for split in found[1:]] == [
        [85, 111],
        [20, 45, 64, 76, 81, 95, 98, 130, 137, 168, 171, 174, 186, 189, 192, 198],
    ]


def test_the_official_lists(articles, tmp_path):
    lists = {"all_train.txt": "Howto1\nHowto2\n", "all_val.txt": "\ufeffHow to 3\r\n\r\nHowto2", "all_test.txt": ""}
    for name, text in lists.items():
        (tmp_path / name).write_bytes(text.encode())
    train, valid, test = data.pair_datasets(articles, small.tokenizer(), titles=tmp_path)
    assert [[target for _, target in pairs(each)] for each in (train, valid, test)] == [["1"] * 2, ["2", "3"] * 2, []]
    assert train.dropped == {"title in none of the lists": 394}
    (tmp_path / "all_test.txt").write_text("Howto4")
    assert len(data.pair_datasets(articles, small.tokenizer(), titles=tmp_path)[2]) == 2
    (tmp_path / "all_test.txt").unlink()
    with pytest.raises(data.DataError, match=r"no such list of titles: .*all_test\.txt"):
        data.pair_datasets(articles, small.tokenizer(), titles=tmp_path)


def test_the_official_lists_have_no_punctuation(tmp_path):
    titles = ["How to Wrap a Horse's Leg5", "How to Mix 1.5", "How to Mix 15"]
    path = save(tmp_path / "a.csv", ("headline", "title", "text"), [(n, each, BODY) for n, each in enumerate(titles)])
    for name, text in {"train": "HowtoWrapaHorsesLeg5\nHowtoMix15", "val": "How to Mix 1.5", "test": ""}.items():
        (tmp_path / f"all_{name}.txt").write_text(text)
    found = data.pair_datasets(path, small.tokenizer(), titles=tmp_path)
    assert [[target for _, target in pairs(each)] for each in found] == [["0", "2"], ["1"], []]


def test_named_columns_are_cut_and_padded_as_transformers_would(tmp_path):
    tok, rows = small.tokenizer(wraps=True), small.preferences(9)
    tok.pad_token = "<|start|>"
    path = small.write(tmp_path / "a.jsonl", rows)
    limits = {"max_source_len": 12, "max_target_len": 6}
    train, _, _ = data.pair_datasets(path, tok, source="prompt", target="chosen", prefix="q: ", split="1", **limits)
    batch = train.collate(list(train))
    want = tok(["q: " + row["prompt"] for row in rows], truncation=True, max_length=12, padding=True)
    assert (batch["input_ids"].tolist(), batch["attention_mask"].tolist()) == (want.input_ids, want.attention_mask)
    labels = tok([row["chosen"] for row in rows], truncation=True, max_length=6).input_ids
    assert batch["labels"].tolist() == [ids + [-100] * (6 - len(ids)) for ids in labels]
    assert train.cut_off == sum(len(tok.encode(row["chosen"])) > 6 for row in rows) > 0


def test_bad_arguments(articles):
    with pytest.raises(data.DataError, match="name both"):
        data.pair_datasets(articles, small.tokenizer(), source="text")
    with pytest.raises(data.DataError, match=r"(?s)'summary'.*headline"):
        data.pair_datasets(articles, small.tokenizer(), source="text", target="summary")
