"""Preparing into, and training from, a real S3 server."""

import json
import sys

import pytest

from tests.support.harness import ROOT, Live
from tests.support.hosts import Rig
from tests.support.s3 import S3

pytestmark = pytest.mark.slow

TOKENIZER = ROOT / "tests/released/corpus/tokenizer.json"
PREPARE = "muster", "data", "prepare", "--tokenizer", TOKENIZER, "--append-eod"
COMPARE = """
    import os, sys, time
    from muster import data
    remote, local = (data.gpt_datasets(each, seq_len=64)[0] for each in sys.argv[1:])
    assert remote.fingerprint == local.fingerprint
    pairs = zip(*(data.Loader(each, 8, shuffle=False) for each in (remote, local)), strict=True)
    for step, (one, other) in zip(range(300), pairs):
        assert one["tokens"].equal(other["tokens"])
        if step == 5 and os.path.exists("pause"):
            print("paused", file=sys.stderr, flush=True)
            while os.path.exists("pause"):
                time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def s3(needs_root):
    with Rig(2) as rig:
        yield S3(rig)


@pytest.fixture
def on_host(ws, s3, tmp_path):
    """Runs a command beside the store, with the test's input files in the bucket, under `in/`."""

    def run(*argv, code=0, **env):
        result = ws.run(*s3.rig.on("n1"), *argv, env=s3.env | {"MUSTER_CACHE": str(tmp_path / "cache")} | env)
        assert result.returncode == code, result.stderr
        return result

    rows = (ROOT / "tests/released/corpus/words.jsonl").read_bytes()
    for number, size in enumerate([18 << 20, 1000, 1000]):
        ws.write(f"in/part-{number}.jsonl", rows * (size // len(rows) + 1))
    run(sys.executable, "-c", "import s3fs; s3fs.S3FileSystem().put('in/', 'rig/in/', recursive=True)")
    return run


def test_a_corpus_is_prepared_from_and_into_a_bucket_and_read_through_an_outage(ws, s3, on_host, tmp_path):
    made = on_host(*PREPARE, "s3://rig/in", "--output-prefix", "s3://rig/out/web")
    assert made.stdout == "s3://rig/out/web_text_document\n"
    on_host(*PREPARE, "in", "--output-prefix", "web")
    assert not list(ws.path.glob("s3:*"))
    assert "checksums match" in on_host("muster", "data", "verify", "s3://rig/out/web_text_document").stdout
    info = json.loads(on_host("muster", "data", "info", "--json", "s3://rig/out/web_text_document").stdout)
    assert info["inputs"][0] == "s3://rig/in/part-0.jsonl"

    # Another machine finds the corpus up to date, and needs no right to write.
    elsewhere = {"MUSTER_CACHE": str(tmp_path / "other"), "AWS_ACCESS_KEY_ID": "rig-reader-key"}
    on_host(*PREPARE, "s3://rig/in", "--output-prefix", "s3://rig/out/web", **elsewhere)
    assert not (tmp_path / "other/corpora").exists()
    refused = on_host(*PREPARE, "s3://rig/in", "--output-prefix", "s3://rig/out/new", code=2, **elsewhere).stderr
    assert "cannot write to s3://rig/out/new_text_document: " in refused

    ws.write("compare.py", COMPARE)
    ws.write("pause", "")
    env = s3.env | elsewhere | {"MUSTER_STREAM_CACHE": "1M"}
    command = sys.executable, "compare.py", "s3://rig/out/web_text_document", "web_text_document"
    job = Live(ws, *s3.rig.on("n1"), *command, env=env)
    job.says("paused")
    s3.down()
    (ws.path / "pause").unlink()
    job.says(r"still waiting for s3://rig/out/web_text_document\.bin|trying again for up to")
    s3.up()
    job.finish()


def test_missing_credentials_are_named(on_host):
    unset = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    assert "no credentials were found" in on_host(*PREPARE, "s3://rig/in", code=2, **unset).stderr


def test_the_cache_works_on_a_bucket_mount_or_says_at_once_that_it_cannot(ws, s3, on_host):
    s3.mount(ws, "n1", "--vfs-cache-mode=off")
    refused = on_host(*PREPARE, "in/part-1.jsonl", code=2, MUSTER_CACHE="/mnt/bucket/cache").stderr
    assert "as is usual for a mounted bucket" in refused
    s3.mount(ws, "n1", "--vfs-cache-mode=full")
    prefix = on_host(*PREPARE, "in/part-1.jsonl", MUSTER_CACHE="/mnt/bucket/cache").stdout.strip()
    assert "checksums match" in on_host("muster", "data", "verify", prefix).stdout
