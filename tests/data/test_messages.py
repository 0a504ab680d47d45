"""The exact text of the data layer's most common messages. Update it with `pytest --inline-snapshot=fix`."""

# ruff: noqa: E501

from pathlib import Path

import pytest
from inline_snapshot import snapshot

from muster import data
from muster.cli.data import main
from tests.data.corpora import jsonl, saved


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch):
    """Work in a directory with the tokenizer `tiny`, and three documents in `web.jsonl`."""
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "tiny" / "tokenizer.json")
    jsonl(tmp_path / "web.jsonl", ["the light", "of a prism", "falls upon paper"])


def portable(text):
    return text.replace(str(Path.cwd()), "/data")


def error_of(function, *args, **options):
    with pytest.raises(data.DataError) as caught:
        function(*args, **options)
    return portable(caught.value.render())


def test_an_input_cannot_be_used():
    assert error_of(data.prepare, "wbe.jsonl", "tiny") == snapshot("""\
muster: error: there is no file or directory wbe.jsonl
  the working directory is /data
  hint: check the path\
""")
    Path("web.xlsx").write_text("x")
    assert error_of(data.prepare, "web.xlsx", "tiny") == snapshot("""\
muster: error: cannot tell the format of web.xlsx
  hint: the known extensions are .jsonl, .json, .csv, .tsv, .parquet, .arrow, .txt, with or without .gz or .zst; unpack or rename it, or name the format with --format (format= in Python)\
""")
    assert error_of(data.prepare, "web.jsonl", "./tokenizer") == snapshot("""\
muster: error: no such tokenizer: ./tokenizer
  hint: pass a model on the Hub, a directory, a tokenizer.json, GPT-2's vocab.json or a sentencepiece .model\
""")


def test_rows_cannot_be_used():
    assert error_of(data.prepare, "web.jsonl", "tiny", key="content") == snapshot("""\
muster: error: web.jsonl has no column 'content'
  its columns: 'text'
  hint: choose the text column with --json-keys (key= in Python)\
""")
    Path("bad.csv").write_text("id,text\n1,one\n2,two, three\n")
    assert error_of(data.prepare, "bad.csv", "tiny") == snapshot("""\
muster: error: bad.csv:3: wrong number of fields
  the row has 3, but the header on line 1 has 2
  hint: put quotes around cells that hold ',' or a line break, or skip such rows with --skip-malformed (skip_malformed=True in Python)\
""")
    assert error_of(data.prompt_datasets, "web.jsonl", "tiny") == snapshot("""\
muster: error: no row of web.jsonl has any text to tokenize
  no prompt: 3 rows
  its columns are: text
  hint: check that this is the right file, and choose the prompt and answer columns, as in --columns question answer (columns= in Python)\
""")
    Path("chats.jsonl").write_text('{"messages": [{"role": "user", "content": "hello"}]}\n')
    assert error_of(data.prompt_datasets, "chats.jsonl", "tiny") == snapshot("""\
muster: error: chats.jsonl has chat messages, but the tokenizer /data/tiny has no chat template
  hint: use the model's instruction-tuned tokenizer, or copy a chat_template.jinja into this one's directory\
""")


def test_a_corpus_is_rebuilt(capsys):
    data.prepare("web.jsonl", "tiny")
    jsonl(Path("web.jsonl"), ["the light", ""])
    data.prepare("web.jsonl", "tiny")
    assert capsys.readouterr().err == snapshot("""\
muster: preparing web.jsonl again: web.jsonl changed
muster: web.jsonl: left out 1 row (empty text: 1)
""")


def test_a_corpus_is_described_misnamed_and_truncated(capsys):
    data.prepare("web.jsonl", "tiny", output_prefix="web")
    main(["info", "web_text_document"])
    assert portable(capsys.readouterr().out) == snapshot("""\
/data/web_text_document
  documents  3
  sequences  3, of 3 to 6 tokens
  tokens     14, as uint16 (0 KiB)
  tokenizer  /data/tiny
  EOD        0
  inputs     web.jsonl
  settings   keys=['text'], append_eod
  checksums  SHA-256, in the manifest
""")
    assert error_of(data.open, "web") == snapshot("""\
muster: error: cannot read /data/web.idx: No such file or directory
  hint: did you mean /data/web_text_document?\
""")
    assert error_of(data.gpt_datasets, [1, "web_text_document", 2, "web_text_document"], seq_len=4) == snapshot("""\
muster: error: a blend with weights has no epoch, so num_samples must give the length of the train set
  hint: pass num_samples=(TRAIN, VALID, TEST), or leave the weights out to read each corpus once\
""")
    Path("web_text_document.bin").write_bytes(b"\0\0")
    assert error_of(data.open, "web_text_document") == snapshot("""\
muster: error: /data/web_text_document.bin and /data/web_text_document.idx do not belong together
  the index describes 28 bytes, and the .bin has 2
  hint: one file was truncated or replaced: copy both again, or prepare the corpus again\
""")


def test_rows_are_too_long_to_pack():
    assert error_of(data.pack, [[1, 2, 3], [4]], 2) == snapshot("""\
muster: error: 1 of 2 rows are longer than 2 tokens, and packing does not split rows
  hint: raise seq_len to 3, truncate the rows, or pass drop_long=True\
""")


def test_a_loader_is_misused():
    rows = list(range(10))
    assert error_of(data.Loader, rows, 4, rank=0, world_size=3) == snapshot("""\
muster: error: global_batch=4 is not divisible by the world size, 3
  hint: use a multiple of 3\
""")
    assert error_of(data.Loader, rows, 16) == snapshot("""\
muster: error: the dataset has 10 samples, too few for one batch of 16
  hint: use a smaller batch; or for evaluation, pass drop_last=False\
""")
    assert error_of(data.Loader, iter(rows), 2) == snapshot(
        "muster: error: a Loader needs a map-style dataset, with __len__ and __getitem__, not list_iterator"
    )
    loader = data.Loader(rows, 2)
    assert error_of(data.Loader(rows[:8], 2).load_state_dict, loader.state_dict()) == snapshot("""\
muster: error: the loader state was saved with a different dataset
  size: saved 10, now 8
  hint: use the dataset and the seed that the state was saved with, or do not load the state\
""")
    assert error_of(data.Loader(rows, 2, seed=1).load_state_dict, loader.state_dict()) == snapshot("""\
muster: error: the loader state was saved with a different seed or shuffle setting
  saved seed 0, now seed 1
  hint: use the dataset and the seed that the state was saved with, or do not load the state\
""")
    earlier, _ = iter(loader), iter(loader)
    assert error_of(next, earlier) == snapshot("""\
muster: error: this iterator is no longer valid: load_state_dict() or iter(loader) was called after it was created
  hint: start a new loop over the loader; two loops at once need two loaders\
""")
