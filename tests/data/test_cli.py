"""`muster data`, on our corpora and on Megatron's."""

import json
import os
import shutil
from pathlib import Path

import pytest

from muster import data
from muster.data.tokenizers import spec
from tests.data.corpora import EOD, GPT2, expected, finish, from_hub, ids, jsonl, long_texts, pair, saved, texts, tiny

pytestmark = pytest.mark.integration


def run(site, line, **options):
    result = site.ws.muster("data", *line.split(), **options)
    assert "Traceback" not in result.stderr
    return result


def ours(site, name, rows, tokenizer=None):
    source = jsonl(site.path / f"{name}.jsonl", rows)
    return data.prepare(source, tokenizer or site.tokenizer, output_prefix=site.path / name).prefix


@pytest.fixture
def theirs(site):
    """Write the corpora `a_text_document` and `b_text_document` as Megatron would: with no manifest."""
    for name, rows in {"a": texts(3), "b": texts(4)}.items():
        os.remove(f"{ours(site, name, rows)}.manifest.json")


def test_megatrons_command_line_gives_megatrons_files(site, golden):
    flags = "--tokenizer-type HuggingFaceTokenizer --append-eod --workers 1 --log-interval 10 --tokenizer-hf-use-fast"
    run(site, f"prepare --input {golden}/edge.jsonl --output-prefix e --tokenizer-model {from_hub(GPT2)} {flags}")
    assert pair(site.path / "e_text_document") == pair(golden / "edge_text_document")


def test_several_keys_with_vocabulary_and_merges_and_no_eod(site):
    tiny().model.save(str(site.path))
    site.ws.write("a.jsonl", '{"q": "the light", "a": ["rays", "bend"]}\n')
    tokenizer = "--tokenizer-type GPT2BPETokenizer --vocab-file vocab.json --merge-file merges.txt"
    result = run(site, f"prepare --input a.jsonl --output-prefix p --json-keys q a --partitions 2 {tokenizer}")
    assert result.stdout.split() == [f"{site.path}/p_q_document", f"{site.path}/p_a_document"]
    assert ids(site.path / "p_a_document") == [row[:-1] for row in expected(["rays", "bend"])]
    assert "--partitions has no effect" in result.stderr
    assert run(site, "show p_q_document").stdout == "the light\n"


def test_sentences(site):
    pytest.importorskip("nltk")
    for name in ("collocations.tab", "ortho_context.tab", "sent_starters.txt", "abbrev_types.txt"):
        site.ws.write(f"nltk/tokenizers/punkt_tab/english/{name}", "dr" if "abbrev" in name else "")
    site.ws.env["NLTK_DATA"] = str(site.path / "nltk")
    jsonl(site.path / "a.jsonl", ["Ask Dr. Newton.\n\nRays bend."])
    for flags, first in [([], "Ask Dr. Newton."), (["--keep-newlines"], "Ask Dr. Newton.\n\n")]:
        site.prepare("a.jsonl", "--split-sentences", *flags)
        assert ids(site.path / "out/web_text_sentence") == [tiny().encode(first).ids, *expected(["Rays bend."])]
    assert "punkt_tab" in site.prepare("a.jsonl", "--split-sentences", "--lang", "elvish", code=2).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prepare --tokenizer tiny", "no input files"),
        ("prepare a.jsonl", "name the tokenizer with --tokenizer"),
        ("prepare a.jsonl --tokenizer tiny --output-prefix out/", "not a directory"),
        ("prepare a.jsonl --tokenizer tiny --output-prefix a.jsonl/x", "cannot write to"),
        ("prepare a.jsonl --tokenizer tiny --json-keys body", "its columns: 'text'"),
        ("prepare a.jsonl --tokenizer tiny --json-keys a-b a_b", "would be written to the same file"),
        ("prepare a.jsonl --tokenizer-type TikTokenizer", "is not supported"),
        ("clean --delete", "needs the prefix"),
    ],
)
def test_a_wrong_command_line(site, line, message):
    jsonl(site.path / "a.jsonl", texts(2))
    assert message in run(site, line, code=2).stderr


@pytest.mark.parametrize("module", ["numpy", "tokenizers", "msgspec"])
def test_a_missing_extra_names_the_pip_command(site, module):
    site.at_startup(f"import sys; sys.modules[{module!r}] = None")
    jsonl(site.path / "a.jsonl", texts(2))
    said = run(site, "prepare a.jsonl --tokenizer tiny", code=2).stderr
    assert module in said and 'pip install ".[data]"' in said


def test_help_imports_nothing_of_the_data_layer(site):
    result = run(site, "prepare --help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "--append-eod" in result.stdout and "muster.cli" in result.stderr
    assert "numpy" not in result.stderr and "muster.data" not in result.stderr


def test_info_show_and_verify_on_ours(site):
    rows = [*long_texts()[:400], ""]
    prefix = ours(site, "web", rows)
    facts = json.loads(run(site, "info web_text_document.idx --json").stdout)
    assert (facts["documents"], facts["sequences"], facts["eod_id"]) == (401, 400, 0)
    assert "empty text: 1" in run(site, "info web_text_document").stdout
    assert run(site, "show web_text_document 7 400").stdout == f"{rows[7]}{EOD}\n\n"
    assert "there is no document 401" in run(site, "show web_text_document 401", code=2).stderr
    assert "checksums match" in run(site, "verify web_text_document").stdout
    with open(f"{prefix}.bin", "r+b") as file:
        file.seek(1 << 14)  # just past what opening looks at
        file.write(b"\xff")
    said = run(site, "verify web_text_document", code=1).stderr
    assert "web_text_document.bin is damaged" in said and "clean --delete" in said
    assert "is damaged" in run(site, "merge web_text_document --output-prefix m", code=2).stderr


def test_show_says_when_the_tokenizer_is_not_the_same(site):
    ours(site, "web", ["A"])
    saved(site.tokenizer, tiny(300))
    assert "is no longer" in run(site, "show web_text_document").stderr
    shutil.rmtree(site.tokenizer.parent)
    assert "--ids" in run(site, "show web_text_document", code=2).stderr


def test_the_commands_on_megatrons(site, theirs):
    assert "there is no manifest" in run(site, "info a_text_document").stdout
    assert "no checksums" in run(site, "verify a_text_document").stdout
    assert run(site, "show a_text_document 0").stdout.split() == [str(token) for token in expected(texts(3))[0]]
    run(site, "merge --input . --output-prefix all")
    assert ids(site.path / "all") == expected(texts(3) + texts(4))
    assert run(site, "show all 0 --tokenizer tiny").stdout == f"{texts(3)[0]}{EOD}\n"


def test_merging_gives_the_bytes_of_preparing_together(site):
    ours(site, "a", [*texts(3), ""])
    ours(site, "b", texts(4), tiny())
    run(site, "merge a_text_document.bin a_text_document.idx b_text_document --output-prefix new/all")
    assert pair(site.path / "new/all") == pair(ours(site, "whole", [*texts(3), "", *texts(4)]))
    assert data.open(site.path / "new/all").eod_id == 0 and len(os.listdir(site.path / "new")) == 3
    ours(site, "c", ["1"], spec.null(5))
    assert "different tokenizers" in run(site, "merge a_text_document c_text_document --output-prefix m", code=2).stderr
    assert "both an input" in run(site, "merge a_text_document --output-prefix a_text_document", code=2).stderr


def test_cleaning_a_prefix_deletes_the_corpus_only_when_told_to(site, theirs):
    gone = [".a_text_document.building/key/0-0.npz", "a_text_document/cache/GPTDataset_indices/x.npy"]
    kept = [".a_text_document_v2.building/key/0-0.npz", "a_text_document/notes.txt", "pytorch_model.bin"]
    for name in gone + kept:
        site.ws.write(name, "x")
    assert len(run(site, "clean a_text_document --delete --dry-run").stdout.split()) == 4
    assert "only with --delete" in run(site, "clean a_text_document").stderr
    assert len(data.open(site.path / "a_text_document")) and not any((site.path / name).exists() for name in gone)
    assert "did you mean" in run(site, "clean a --delete", code=2).stderr
    assert "there is no corpus" in run(site, "clean pytorch_model.bin --delete", code=2).stderr
    run(site, "clean a_text_document --delete")
    assert not list(site.path.glob("a_text_document.*")) and all((site.path / name).exists() for name in kept)


def test_cleaning_the_cache_spares_the_recent_the_busy_and_what_is_not_ours(site):
    old, recent = (Path(data.prepare(jsonl(site.path / "a.jsonl", texts(n)), tiny()).prefix).parent for n in (1, 2))
    os.utime(old, (0, 0))
    own = jsonl(site.cache / "corpora" / "mine.jsonl", ["a"])
    assert len(run(site, "info").stdout.splitlines()) == 2
    run(site, "clean --older-than 30")
    assert recent.exists() and not old.exists()
    jsonl(site.path / "a.jsonl", long_texts(0.99))
    process = site.start("a.jsonl", cached=True)
    site.wait_at_gate(saved=4)
    assert "which a running job is building" in run(site, "clean").stderr
    assert len(site.saved_shards()) == 4 and not recent.exists()
    process.kill()
    finish(process, -9)
    site.wait_for_no_process()
    run(site, "clean")
    assert list(site.cache.glob("*/*")) == [own]
