"""URLs and hub sets, through the real clients, against a server on the loopback address."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from muster.data.errors import DataError
from muster.data.formats.registry import chunks, open_reader
from muster.data.sources import downloads, urls
from muster.data.sources.locate import find, find_splits

pytestmark = pytest.mark.usefixtures("server")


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
    assert downloads.redact(address) == shown


def test_half_a_download_is_not_kept(server):
    server.pages["/a.jsonl"], server.cut = row("a") * 2, len(row("a"))
    assert "download it by other means" in refusal(f"{server.url}/a.jsonl")
    server.cut = None
    assert texts(f"{server.url}/a.jsonl") == ["a", "a"]


def test_a_page_is_not_taken_for_the_file(server):
    server.pages["/a.csv"] = b"<html>Sign in</html>"
    assert "gives a web page, not the file" in refusal(f"{server.url}/a.csv")


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(urls, "_STALL_SECONDS", 3600)  # so that only the timeout above can end the wait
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
