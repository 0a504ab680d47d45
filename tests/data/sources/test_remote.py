"""URLs and hub sets, through the real clients, against a server on the loopback address."""

import gzip
import json
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants, snapshot_download

from muster import data
from muster.data.datasets.prompts.inputs import find_files
from muster.data.errors import DataError
from muster.data.formats.registry import chunks, open_reader
from muster.data.remote import errors, objects, transfer
from muster.data.sources.locate import find, find_splits
from tests.support.harness import ROOT

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.integration]


def row(text):
    return json.dumps({"text": text}).encode() + b"\n"


def parquet(text):
    out = pa.BufferOutputStream()
    pq.write_table(pa.table({"text": [text]}), out)
    return out.getvalue().to_pybytes()


def texts_of(sources):
    return [
        row["text"] for source in sources for chunk in chunks(source, 999) for _, row in open_reader(chunk, ["text"])
    ]


def texts(location):
    return texts_of(find([location]))


def split_texts(location):
    return {split: texts_of(sources) for split, sources in find_splits(location).items()}


def refusal(location):
    with pytest.raises(DataError) as caught:
        find([location])
    return str(caught.value)


def test_a_file_system(tmp_path):
    root = f"memory://{tmp_path.name}"
    system = fsspec.filesystem("memory")
    system.pipe({f"{root}/train/a.jsonl": row("a"), f"{root}/test.jsonl": row("t"), f"{root}/.b.jsonl": row("b")})
    assert split_texts(root) == {"train": ["a"], "test": ["t"]}
    assert texts(f"{root}:test") == texts(f"{root}/test.jsonl") == ["t"]
    assert [source.name for source in find([f"{root}/**/*.jsonl"])] == [f"{root}/test.jsonl", f"{root}/train/a.jsonl"]
    system.pipe(f"{root}/test.jsonl", row("u"))
    assert texts(f"{root}/test.jsonl") == ["u"]
    assert "it does not exist" in refusal(f"{root}/absent.jsonl")
    assert "does not know this kind of URL" in refusal("nosuchscheme://a/b.jsonl")


def test_each_version_is_downloaded_once_and_outlives_the_server(server, capsys):
    url = f"{server.url}/a.jsonl.gz"
    server.pages["/a.jsonl.gz"] = gzip.compress(row("a"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(texts, [url] * 4)) == [["a"]] * 4
    assert server.gets == ["/a.jsonl.gz"]
    server.pages["/a.jsonl.gz"] = gzip.compress(row("b"))
    assert texts(url) == ["b"]
    server.status = 404
    assert "the server answered 404" in refusal(url)
    server.stop()
    assert texts(url) == ["b"]
    assert f"cannot fetch {url}: Connection refused; using the copy in the cache" in capsys.readouterr().err


def test_a_folder_on_the_web(server):
    index = b'<a href="?C=N">Name</a> <a href="../">up</a> <a href="train.json">1</a> <a href="eval.json">2</a>'
    server.pages |= {"/set": index, "/set/": index, "/set/train.json": row("a"), "/set/eval.json": row("b")}
    assert texts(f"{server.url}/set") == ["a"]
    assert split_texts(f"{server.url}/set/") == {"train": ["a"], "eval": ["b"]}
    assert texts(f"{server.url}/set/*.json") == texts(f"{server.url}/set/**") == ["b", "a"]


def test_secrets_are_never_shown_or_kept(server, cache_folder, capsys):
    url = server.url.replace("://", "://me:SECRET@") + "/a.jsonl?token=SECRET&x=a:b"
    assert f"cannot fetch {server.url}/a.jsonl: the server answered 404" in refusal(url)
    server.pages["/a.jsonl"] = row("a")
    (source,) = find([url])
    assert source.name == f"{server.url}/a.jsonl"
    server.stop()
    assert find([url]) == [source]
    kept = [f"{path} {path.read_text() if path.is_file() else ''}" for path in cache_folder.rglob("*")]
    assert "SECRET" not in repr([kept, source, capsys.readouterr(), refusal(url.replace("a.jsonl", "b.jsonl"))])


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("s3://key:se/c?r#et@bucket/a.csv", "s3://bucket/a.csv"),
        ("https://token@host/a@b.csv#secret", "https://host/a@b.csv"),
        ("ftp://me:p@ss@host/a.csv", "ftp://host/a.csv"),
        ("http://[::1]:80/a.csv?token=a::b", "http://[::1]:80/a.csv"),
        ("http://host:80?user=a@b&token=c", "http://host:80"),
        ("zip://a.csv::https://me:secret@host/a.zip?sig=1", "zip://a.csv::https://host/a.zip"),
    ],
)
def test_addresses_as_shown(address, shown):
    assert errors.redact(address) == shown


def test_half_a_download_is_not_kept(server, monkeypatch):
    monkeypatch.setattr(transfer, "PATIENCE", 0.1)
    server.pages["/a.jsonl"], server.cut = row("a") * 2, len(row("a"))
    assert "download it by other means" in refusal(f"{server.url}/a.jsonl")
    server.cut = None
    assert texts(f"{server.url}/a.jsonl") == ["a", "a"]


def test_a_page_is_not_taken_for_the_file(server):
    server.pages["/a.csv"] = b"<html>Sign in</html>"
    assert "gives a web page, not the file" in refusal(f"{server.url}/a.csv")


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(errors, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(objects, "_STALL_SECONDS", 3600)  # so that only the timeout above can end the wait
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        assert "timed out" in refusal(f"{url}/a.jsonl")
        assert "timed out" in refusal("owner/name")


def test_a_hub_set_downloads_only_the_split_in_use(server, capsys):
    train, test = "data/train-00000-of-00001-2a1d.parquet", "data/test-00000-of-00001-8c7c.parquet"
    server.publish({train: parquet("a"), test: parquet("t"), "README.md": b"#", "stats.json": b"{}"})
    assert [source.name for source in find(["owner/name"])] == [f"hf://datasets/owner/name/{train}"]
    assert not any("test-" in path for path in server.gets)
    server.stop()
    assert texts("hf://datasets/owner/name") == ["a"]
    assert "using the copy in the cache" in capsys.readouterr().err
    assert "hf download owner/name --repo-type dataset" in refusal("owner/name:test")


def test_a_new_commit_downloads_only_what_changed(server):
    server.publish({"x/train.json": row("a"), "y/train.json": row("b"), "x/validation.json": row("v")})
    assert split_texts("owner/name") == {"train": ["a", "b"], "validation": ["v"]}
    server.publish({"x/train.json": row("a"), "y/train.json": row("c")})
    assert texts("owner/name") == ["a", "c"]
    assert texts("hf://datasets/owner/name/**") == ["a", "c"]
    assert sum(path.endswith("x/train.json") for path in server.gets) == 1
    assert texts("hf://datasets/owner/name/y") == texts("hf://datasets/owner/name/y/train.json") == ["c"]


def test_configurations(server):
    files = {"one/a.jsonl": row("a"), "one/b.jsonl": row("b"), "two/train.jsonl": row("c")}
    splits = [{"split": "train", "path": "one/a*"}, {"split": "Held", "path": ["**/b.jsonl"]}]
    configs = [{"config_name": "main", "data_files": splits}, {"config_name": "other", "data_dir": "two"}]
    server.publish(files, configs)
    assert "several configurations, and no default\n  main, other" in refusal("owner/name")
    assert split_texts("hf://datasets/owner/name/main") == {"train": ["a"], "held": ["b"]}
    server.publish(files, [configs[0], configs[1] | {"default": True}])
    assert texts("owner/name") == ["c"]


def test_a_set_with_only_a_script_comes_from_the_parquet_copy(server):
    server.publish({"name.py": b"raise SystemExit", "dataset_infos.json": b"{}"})
    assert "it has only a loading script" in refusal("owner/name")
    server.publish({"default/train/0000.parquet": parquet("a")}, revision="refs/convert/parquet")
    assert split_texts("owner/name") == {"train": ["a"]}
    assert not any(path.endswith(".py") for path in server.gets)


def test_a_local_folder_comes_before_the_hub(server, tmp_path, monkeypatch):
    assert "no local path has this name either" in refusal("owner/name")
    server.publish({"train.jsonl": row("a")})
    (tmp_path / "owner").mkdir()
    assert "there is no file or directory owner/name" in refusal("owner/name")
    assert texts("hf://datasets/owner/name") == ["a"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE is set" in refusal("hf://datasets/owner/other")


def test_a_listing_of_many_pages_is_whole_and_a_429_is_waited_out(server, capsys):
    server.publish({f"data/train-{n:05}-of-00010.jsonl": row(str(n)) for n in range(10)})
    server.limited_requests = (1,)
    assert texts("owner/name") == list("0123456789")
    assert "asks for a wait of 1" in capsys.readouterr().err


def test_any_split_can_be_named(server):
    names = ("train_sft", "test_sft", "2023")
    server.publish({f"data/{name}-00000-of-00001.jsonl": row(name) for name in names})
    assert [texts(f"owner/name:{name}") for name in names] == [[name] for name in names]
    assert texts("owner/name:2023,train_sft") == ["2023", "train_sft"]
    _, train, valid = find_files("owner/name:train_sft,test_sft")
    assert (texts_of(train), texts_of(valid)) == (["train_sft"], ["test_sft"])
    with pytest.raises(DataError, match="as in owner/name:train_sft,"):
        find_files("owner/name")
    server.publish({"train.jsonl": row("a"), "dev.jsonl": row("d")})
    assert texts("owner/name:dev") == texts("owner/name:validation") == ["d"]


def test_lists_of_urls_beside_a_script_are_not_taken_for_the_text(server):
    server.publish({"name.py": b"", "urls/arxiv.txt": b"https://example.org/a", "README.md": b"#"})
    assert "it has only a loading script" in refusal("owner/name")
    assert texts("hf://datasets/owner/name/urls/*.txt") == ["https://example.org/a"]


def test_beside_a_script_with_no_parquet_copy_only_files_that_are_named_for_splits_are_read(server):
    server.publish({"name.py": b"", "data/train00.jsonl": row("a"), "data/dev00.jsonl": row("b"), "urls.txt": b"x"})
    assert split_texts("owner/name") == {"train": ["a"], "dev": ["b"]}
    server.publish({"name.py": b"", "train.jsonl": row("a"), "sample.jsonl": row("b")})
    assert "it has only a loading script" in refusal("hf://datasets/owner/name")


def test_the_hubs_own_cache_serves_offline_unless_it_has_only_a_part(server, monkeypatch, capsys):
    shards = {f"data/{split}-0000{n}-of-00002.jsonl": row(split) for split in ("train", "test") for n in range(2)}
    server.publish(shards)
    options = {"repo_type": "dataset", "endpoint": server.url}
    snapshot_download("owner/name", ignore_patterns="*train-00001*", **options)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "has only 1 of the 2 files of train" in refusal("owner/name")
    snapshot_download("owner/name", **options)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert split_texts("owner/name") == {"train": ["train"] * 2, "test": ["test"] * 2}
    assert "the Hub cannot be reached, so the 4 files in" in capsys.readouterr().err


def test_one_rank_asks_the_hub_for_all(ws, server, tmp_path):
    server.publish({"train.jsonl": row("a")})
    env = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = sys.executable, "-c", "from muster.data.sources.locate import find; find('owner/name')"
    ranks = [ws.start(*command, env=env | {"no_proxy": "127.0.0.1", "MUSTER_CACHE": "cache"}) for _ in range(3)]
    assert [(rank.communicate()[1], rank.returncode)[1] for rank in ranks] == [0] * 3
    assert server.gets.count("/api/datasets/owner/name") == 1
    assert sum(path.endswith("train.jsonl") for path in server.gets) == 1


def test_a_broken_transfer_goes_on_where_it_was(server, monkeypatch):
    monkeypatch.setattr(transfer, "_PART", 1000)
    monkeypatch.setattr(transfer, "PATIENCE", 0.1)
    server.pages["/a.jsonl"] = b"".join(row(f"{n:03}") for n in range(300))
    server.on_range = lambda path, start, stop: 503 if start == 2000 else None
    assert "the server answered 503" in refusal(f"{server.url}/a.jsonl")
    starts = []
    server.on_range = lambda path, start, stop: starts.append(start)
    assert texts(f"{server.url}/a.jsonl") == [f"{n:03}" for n in range(300)]
    assert 2000 in starts
    assert not {0, 1000} & set(starts)


def test_a_server_with_no_ranges_and_no_versions_is_read_afresh(server, monkeypatch):
    monkeypatch.setattr(transfer, "_PART", 10)
    server.serves_ranges = server.has_etags = False
    for text in "ab":
        server.pages["/a.jsonl"] = row(text)
        assert texts(f"{server.url}/a.jsonl") == [text]


def test_the_manifest_of_a_corpus_at_a_url_is_written_last(tmp_path, monkeypatch):
    system, written = fsspec.filesystem("memory"), []
    put = type(system).put_file
    monkeypatch.setattr(type(system), "put_file", lambda self, a, b, **more: (put(self, a, b), written.append(b)))
    released = ROOT / "tests/released/corpus"
    arguments = released / "words.jsonl", released / "tokenizer.json"
    for _ in range(2):
        corpus = data.prepare(*arguments, output_prefix=f"memory://{tmp_path.name}/web")
    assert [name.partition(".")[2] for name in written] == ["bin", "idx", "manifest.json"]
    assert corpus.prefix == f"memory://{tmp_path.name}/web_text_document"
    assert (corpus[3] == data.prepare(*arguments)[3]).all()
