"""Each kind of tokenizer gives its own library's ids, and fastokens never changes them."""

import hashlib
import http.server
import io
import json
import socket
import threading
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from muster import data
from muster.data.tokenizers import encoders, fastokens, spec
from tests.data.corpora import EOD, GPT2, expected, from_hub, ids, jsonl, long_texts, saved, texts, tiny

ROWS = [*texts(20), f"spelled {EOD} out", "  two spaces, 12345 and\ta tab\n"]


@pytest.fixture
def rows(tmp_path):
    return jsonl(tmp_path / "rows.jsonl", ROWS)


def test_a_file_saved_with_truncation_and_padding_cuts_nothing(tmp_path, rows):
    tokenizer = tiny()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{EOD} $A", special_tokens=[(EOD, 0)])
    path = saved(tmp_path / "t" / "tokenizer.json", tokenizer)
    assert ids(data.prepare(rows, path)) == ids(data.prepare(rows, tokenizer)) == expected(ROWS)
    assert ids(data.prepare(rows, path.parent, add_special_tokens=True)) == [[0, *row] for row in expected(ROWS)]
    _, quick = fastokens.load(spec.find(path), 1)
    assert quick.encode(ROWS)[1].tolist() == [len(row) - 1 for row in expected(ROWS)]


def test_vocabulary_and_merges_mean_the_same_as_their_tokenizer_json(tmp_path, rows):
    vocabulary, merges = tiny().model.save(str(tmp_path))
    assert spec.find(vocabulary).paths == spec.find(tmp_path).paths == (vocabulary, merges)
    corpus = data.prepare(rows, (vocabulary, merges))
    assert ids(corpus) == expected(ROWS)
    assert corpus.tokenizer_digest == data.prepare(rows, tiny()).tokenizer_digest


def test_a_folder_like_opts(tmp_path, rows):
    from transformers import AutoTokenizer

    vocabulary = Path(tiny().model.save(str(tmp_path))[0])
    known = json.loads(vocabulary.read_text())
    vocabulary.write_text(json.dumps(known | {"</s>": len(known), "<pad>": len(known) + 1}))
    token = {"content": "</s>", "__type": "AddedToken"}
    config = {"bos_token": token, "eos_token": token, "unk_token": token, "pad_token": "<pad>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"}))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    corpus = data.prepare(rows, tmp_path, add_special_tokens=True)
    assert ids(corpus) == [[len(known), *theirs.encode(row, add_special_tokens=False), len(known)] for row in ROWS]


@pytest.mark.integration
def test_sentencepiece_and_megatrons_flags_for_it(site):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(200)), model_writer=model, vocab_size=50, minloglevel=2, num_threads=1
    )
    site.ws.write("sp/tokenizer.model", model.getvalue())
    bare = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(ROWS)
    corpus = data.prepare(jsonl(site.path / "a.jsonl", [*ROWS, "  "]), site.path / "sp")
    assert (ids(corpus), corpus.dropped) == ([[*row, 2] for row in bare], {"no tokens": 1})
    for kind, before in [("GPTSentencePieceTokenizer", []), ("Llama2Tokenizer", [1])]:
        flags = ["--tokenizer-type", kind, "--tokenizer-model", "sp/tokenizer.model", "--legacy-tokenizer"]
        prefix = site.ws.muster("data", "prepare", "--input", "a.jsonl", *flags).stdout.strip()
        assert ids(prefix) == [[*before, *row] for row in bare]


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    [
        GPT2,
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    ],
)
def test_eod_is_the_eos_of_transformers_and_ids_follow_the_file(name, rows):
    from transformers import AutoTokenizer

    found = spec.find(from_hub(name))
    eos = AutoTokenizer.from_pretrained(name).eos_token_id
    theirs = tokenizers.Tokenizer.from_file(found.paths[0]).encode_batch(ROWS, add_special_tokens=False)
    assert ids(data.prepare(rows, name)) == [[*each.ids, eos] for each in theirs]


@pytest.mark.integration
def test_bert_has_no_eod_unless_one_is_named(rows):
    name = from_hub("google-bert/bert-base-uncased")
    with pytest.raises(data.DataError, match=r"(?s)no end-of-text token.*--eod-token"):
        data.prepare(rows, name)
    assert data.prepare(rows, name, eod_token="[SEP]")[0][-1] == 102


def test_few_tokens_with_high_ids_and_no_unknown(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"x": 65535, "y": 65536, "</s>": 128000}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    assert ids(data.prepare(jsonl(tmp_path / "a.jsonl", ["x y"]), tokenizer)) == [[65535, 65536, 128000]]
    with pytest.raises(data.DataError, match="cannot encode this input"):
        data.prepare(jsonl(tmp_path / "a.jsonl", ["x z"]), tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "version https://git-lfs", "cannot load the tokenizer"),
        ("tokenizer_config.json", "{", r"cannot read .*tokenizer_config\.json"),
        ("tokenizer_config.json", '{"chat_template": [1]}', "is not in the format that transformers writes"),
        ("tokenizer_config.json", '{"eos_token": "<end>"}', "has no token '<end>'"),
    ],
)
def test_a_broken_tokenizer_is_named(tmp_path, rows, name, content, message):
    folder = saved(tmp_path / "t" / "tokenizer.json").parent
    (folder / name).write_text(content)
    with pytest.raises(data.DataError, match=message):
        encoders.load(spec.find(folder)) if name == "tokenizer.json" else data.prepare(rows, folder)


def test_the_real_fastokens_is_used_and_agrees(tmp_path):
    pytest.importorskip("fastokens")
    _, quick = fastokens.load(spec.find(tiny()), 1)
    assert quick.encode(ROWS)[0].tolist() == [each for row in expected(ROWS) for each in row[:-1]]
    assert ids(data.prepare(jsonl(tmp_path / "a.jsonl", long_texts()), tiny())) == expected(long_texts())


@pytest.mark.integration
@pytest.mark.parametrize(
    "lie",
    ["True", "len(text) > 1500", "'☃' in text", "1 / 0", "'late' in text"],
    ids=["always", "on long texts", "on one late character", "by failing", "in the last part"],
)
def test_a_lying_fastokens_changes_nothing(site, lie):
    rows = [row.replace("light", "late") if number > 450 else row for number, row in enumerate(long_texts())]
    rows[-7] += " ☃"
    jsonl(site.path / "a.jsonl", rows)
    assert site.prepare("a.jsonl", env={"LIE": lie}).stderr.count("faster tokenizer disagrees") == 1
    assert ids(site.out) == expected(rows)


@pytest.mark.parametrize("name", ["./tiny2", "tiny/tokeniser.json", "/no/such/folder", "a/b/c", ""])
def test_a_mistyped_path_is_not_looked_for_on_the_hub(name, monkeypatch):
    monkeypatch.delattr("muster.data.tokenizers.hub.fetch")
    with pytest.raises(data.DataError, match="no such tokenizer"):
        spec.find(name)


@pytest.fixture
def hub(site):
    """A hub of one repository. A file's content may be replaced with a status."""
    files = {"tokenizer.json": tiny().to_str().encode(), "tokenizer_config.json": b'{"eos_token": "a"}'}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            answer = files.get(name, 404)
            body = answer if isinstance(answer, bytes) else b""
            etag = hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest()
            self.send_response(200 if body else answer)
            for header in [("ETag", etag), ("X-Repo-Commit", "0" * 40), ("Content-Length", len(body))]:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        point_at(site, server.server_port)
        yield files
        server.shutdown()


def point_at(site, port):
    site.ws.env = {name: value for name, value in site.ws.env.items() if not name.startswith("HF_")}
    site.ws.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(site.path / "hf"), "no_proxy": "*"}
    jsonl(site.path / "a.jsonl", ROWS)


def prepare_from_hub(site, **options):
    return site.ws.muster("data", "prepare", "a.jsonl", "--tokenizer", "some/model", "--append-eod", **options)


@pytest.mark.integration
def test_a_file_that_failed_is_not_taken_for_absent_and_the_clients_copy_serves(site, hub):
    hub["special_tokens_map.json"] = 403
    assert "403" in prepare_from_hub(site, code=2).stderr
    hub["special_tokens_map.json"] = b'{"eos_token": "b"}'
    assert data.open(prepare_from_hub(site).stdout.strip()).eod_id == tiny().token_to_id("b")
    hub.update(dict.fromkeys(hub, 403))
    elsewhere = {"MUSTER_CACHE": str(site.path / "other")}
    assert data.open(prepare_from_hub(site, env=elsewhere).stdout.strip()).eod_id == tiny().token_to_id("b")


@pytest.mark.integration
@pytest.mark.parametrize(("silent", "reason"), [(False, "refused"), (True, "timed out")])
def test_an_unreachable_hub_is_given_up_on(site, silent, reason):
    if silent:
        site.at_startup("from muster.data.sources import downloads; downloads.TIMEOUT_SECONDS = 0.5")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if silent:
            server.listen()
        point_at(site, server.getsockname()[1])
        said = prepare_from_hub(site, code=2, timeout=60).stderr
    assert "is not a local path" in said and "127.0.0.1" in said and "copy its tokenizer files" in said
    assert reason in said and "Traceback" not in said
