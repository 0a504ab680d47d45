"""Building a corpus: from any format, after an interruption, and as the ranks of a job."""

import csv
import json
import os
import re
import signal
import subprocess

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from muster import data
from muster.data.build import builder
from muster.data.build.documents import Documents
from muster.data.build.request import BuildRequest
from muster.data.build.shards import DamagedShards, Shards, group_chunks
from muster.data.formats import registry
from muster.data.sources import locate
from muster.data.tokenizers import spec
from tests.data.corpora import expected, finish, ids, jsonl, long_texts, pair, texts, tiny
from tests.support.harness import wait_until

pytestmark = pytest.mark.integration

INPUTS = pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])


def test_every_format_gives_the_same_bytes(tmp_path):
    rows, folder = texts(50), tmp_path / "all"
    plain = jsonl(folder / "a.jsonl", rows)
    jsonl(folder / "b.jsonl.gz", rows)
    (folder / "c.jsonl.zst").write_bytes(zstandard.compress(plain.read_bytes()))
    (folder / "d.json").write_text(json.dumps([{"text": row} for row in rows], indent=1))
    (folder / "e.txt").write_text("\r\n".join(rows), "utf-8-sig")
    for name, delimiter in [("f.csv", ";"), ("g.tsv", "\t")]:
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows([("id", "Text"), *enumerate(rows)])
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), folder / "h.parquet", row_group_size=7)
    pyarrow.feather.write_feather(pyarrow.table({"text": rows}), folder / "i.arrow")
    corpus = data.prepare(folder, tiny())
    assert ids(corpus) == expected(rows * 9)
    assert pair(corpus.prefix) == pair(data.prepare(jsonl(tmp_path / "one.jsonl", rows * 9), tiny()).prefix)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_small_files_share_shards_and_keep_their_order_and_names(site, suffix):
    rows = long_texts(0.99)
    for number in range(0, len(rows), 2):
        jsonl(site.path / f"in/{number:03}.{suffix}", rows[number : number + 2])
    site.open_gate()
    site.prepare("in")
    assert ids(site.out) == expected(rows) and len(site.lines("encoded")) < 12
    jsonl(site.path / f"in/100.{suffix}", ["a", 7])
    assert f"in/100.{suffix}:2: text is not text" in site.prepare("in", code=2).stderr


def test_a_long_document_reaches_the_tokenizer_in_pieces(site):
    site.at_startup("from muster.data.formats import json; json._LONG_LINE = json._PIECE = 100_000")
    rows = ["short", " ".join(long_texts()), "last"]
    jsonl(site.path / "a.jsonl", rows)
    assert "disagrees" not in site.prepare("a.jsonl", env={"LIE": "len(text) > 1 << 18"}).stderr
    assert ids(site.out) == expected(rows)
    assert "limit of 1 MiB" in site.prepare("a.jsonl", "--max-row-mib", "1", "--skip-malformed", code=2).stderr


def test_a_malformed_row_is_named_by_its_line_or_counted(site):
    path = jsonl(site.path / "a.jsonl", [*long_texts(), 7, ""])
    assert "a.jsonl:601: text is not text" in site.prepare("a.jsonl", code=2).stderr
    corpus = data.prepare(path, site.tokenizer, skip_malformed=True)
    assert (len(corpus), corpus.dropped) == (600, {"text is not text": 1, "empty text": 1})


def test_input_with_no_tokens_is_an_error_and_leaves_nothing(site):
    jsonl(site.path / "a.jsonl", ["", None])
    assert "no row of a.jsonl has any text to tokenize" in site.prepare("a.jsonl", code=2).stderr
    assert not list(site.out.parent.iterdir())


def test_long_work_shows_its_rate_and_time_left(site):
    jsonl(site.path / "a.jsonl", long_texts(0.99))
    process = site.start("a.jsonl", env={"PAUSE": "0.5"})
    line = process.stderr.readline()
    site.open_gate()
    finish(process)
    assert re.fullmatch(
        r"muster: tokenizing: +\d+%\|.+\| [\d.]+[kM]/[\d.]+M \[\d\d:\d\d<\d\d:\d\d, [\d.]+[kM]?B/s\]\n", line
    )


@INPUTS
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_an_interrupted_build_goes_on(site, name, how):
    jsonl(site.path / name, long_texts(0.99))
    process = site.start(name)
    site.wait_at_gate(saved=4)
    (os.killpg if how == signal.SIGINT else os.kill)(process.pid, how)
    finish(process, 130 if how == signal.SIGINT else -how)
    site.wait_for_no_process()
    assert [path.name for path in site.out.parent.iterdir()] == [".web_text_document.building"]
    site.open_gate()
    assert "resuming an interrupted build" in site.prepare(name).stderr
    assert len(site.lines("encoded")) == 5 and ids(site.out) == expected(long_texts(0.99))
    assert len(list(site.out.parent.iterdir())) == 3


def test_a_killed_worker_is_reported_and_damaged_parts_are_made_again(site):
    jsonl(site.path / "a.jsonl", long_texts(0.99))
    process = site.start("a.jsonl")
    worker, _ = site.wait_at_gate(saved=4)
    os.kill(worker, signal.SIGKILL)
    assert "was killed by SIGKILL" in finish(process, 2)[1]
    for number, part in enumerate(site.saved_shards()):
        content = part.read_bytes()
        part.write_bytes(content[:5000] + b"\xff" * 8 + content[5008:] if number % 2 else b"")
    site.open_gate()
    site.prepare("a.jsonl")
    assert ids(site.out) == expected(long_texts(0.99))


def test_a_stream_whose_parts_were_cleared_away_is_not_joined_as_empty(tmp_path):
    (source,) = locate.find([str(jsonl(tmp_path / "a.jsonl.gz", ["a"]))])
    with pytest.raises(DamagedShards):
        list(Shards(tmp_path / "gone", group_chunks(registry.chunks(source, 100), 100)).load(1))


MUSTER_RUN = ["muster", "run", "-n", "3"]


@pytest.mark.parametrize(
    ("launch", "name"),
    [
        ([*MUSTER_RUN, "-m", "muster"], "a.jsonl"),
        ([*MUSTER_RUN, "--no-python", "muster"], "a.jsonl.gz"),
        (["torchrun", "--standalone", "--nproc-per-node=3", "-m", "muster"], "a.jsonl"),
    ],
    ids=["module", "no-python", "torchrun"],
)
def test_ranks_share_the_work_and_one_speaks(site, launch, name):
    # A rank holds three parts at most, and none is let through until a second rank has one.
    rows = [f"{row} GATE" for row in long_texts()]
    jsonl(site.path / "in" / name, rows)
    site.ws.write("in/notes.md", "")
    process = site.ws.start(*launch, *site.command("in"))
    wait_until(lambda: len({worker for worker, _ in site.lines("gated")}) > 1)
    site.open_gate()
    stdout, stderr = finish(process)
    assert stdout == str(site.out) and stderr.count("skipping") == stderr.count("ready after") == 1
    assert len({rank for rank, _ in site.lines("encoded")}) > 1
    assert len(site.lines("encoded")) == 5 and ids(site.out) == expected(rows)
    assert len(list(site.out.parent.iterdir())) == 3


@INPUTS
def test_other_ranks_finish_for_one_that_is_killed(site, name):
    jsonl(site.path / name, long_texts(0.5))
    doomed = site.start(name, env={"RANK": "0", "WORLD_SIZE": "3", "GO": "never"})
    site.wait_at_gate()
    site.open_gate()
    others = [site.start(name, env={"RANK": str(rank), "WORLD_SIZE": "3"}) for rank in (1, 2)]
    doomed.kill()
    for process in others:
        finish(process)
    site.wait_for_no_process()
    assert ids(site.out) == expected(long_texts(0.5))


def test_workers_stay_on_the_cores_that_the_job_was_given(site):
    cores = os.sched_getaffinity(0)
    jsonl(site.path / "a.jsonl", long_texts(0.5))
    process = site.ws.start(
        "taskset", "-c", str(min(cores)), "muster", *site.command("a.jsonl"), env={"OMP_NUM_THREADS": "1"}
    )
    worker, builder = site.wait_at_gate()
    bound = os.sched_getaffinity(worker), os.sched_getaffinity(builder)
    site.open_gate()
    finish(process)
    assert bound[0] == bound[1] == {min(cores)}


def test_input_that_changes_during_a_build_is_not_published(site):
    path = jsonl(site.path / "a.jsonl.gz", long_texts(0.01) * 2)
    process = site.start(path.name)
    site.wait_at_gate()
    jsonl(path, texts(5))
    site.open_gate()
    assert "a.jsonl.gz changed while it was being read" in finish(process, 2)[1]
    assert not list(site.out.parent.glob("*.idx"))
    site.prepare(path.name)
    assert ids(site.out) == expected(texts(5)) and not site.saved_shards()


def test_input_that_grows_after_it_was_found_is_not_cut_short(tmp_path):
    found = locate.find([str(jsonl(tmp_path / "a.jsonl", ["a"]))])
    jsonl(tmp_path / "a.jsonl", ["a", "b"])
    with pytest.raises(data.DataError, match="changed while"):
        builder.open_or_build(
            BuildRequest(found, spec.find(tiny()), Documents(("text",), True, False), False, column_hint="")
        )


@pytest.mark.parametrize(
    ("options", "reason"), [("size=100k", "No space left"), ("size=800k", "No space left"), ("ro", "Read-only")]
)
def test_a_full_or_read_only_disk(site, options, reason):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    jsonl(site.path / "a.jsonl", long_texts())
    script = (
        f'mkdir out && mount -t tmpfs -o {options} none out && ! "$@" && ! ls out/*.idx && '
        'mount -o remount,rw,size=9m none out && "$@" && cp -r out kept'
    )
    result = site.ws.run("unshare", "-rm", "sh", "-c", script, "sh", "muster", *site.command("a.jsonl"))
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert re.search(f"cannot write to .*/out.*: {reason}", result.stderr)
    assert ids(site.path / "kept" / site.out.name) == expected(long_texts())


def test_local_input_opens_no_socket_and_needs_no_torch(site):
    site.at_startup("""
        import os, sys
        sys.modules["torch"] = None
        open(f"watched-{os.getpid()}", "w").close()
        sys.addaudithook(lambda event, _: event.startswith("socket.") and os._exit(9))
    """)
    jsonl(site.path / "owner" / "name" / "a.jsonl", texts(3))
    site.prepare("owner/name")
    assert ids(site.out) == expected(texts(3)) and len(list(site.path.glob("watched-*"))) == 2
