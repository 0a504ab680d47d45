"""Each store is built once, from what the input holds now, whatever becomes of the builder."""

import os
import signal
import sys

import pytest

from muster import data
from muster.data.build import pool
from muster.data.cache import checksums, entries, lease
from tests.data.corpora import expected, finish, ids, jsonl, long_texts, saved, texts, tiny
from tests.support.harness import wait_until

SCRIPT = """
    import hashlib
    from muster import data
    corpus = data.prepare("a.jsonl", "tiny")
    print(corpus.prefix, hashlib.sha256(corpus.tokens).hexdigest())
"""


def callers(site, count, env=lambda rank: {}):
    site.ws.write("call.py", SCRIPT)
    ranks = [{"RANK": str(rank), "WORLD_SIZE": str(count)} | env(rank) for rank in range(count)]
    return [site.ws.start(sys.executable, "call.py", env=each) for each in ranks]


@pytest.mark.integration
def test_16_processes_on_a_cold_cache_build_once(site):
    jsonl(site.path / "a.jsonl", long_texts())
    (answer,) = {finish(process)[0] for process in callers(site, 16)}
    assert ids(answer.split()[0]) == expected(long_texts())
    assert len(site.lines("encoded")) == 5 and len({rank for rank, _ in site.lines("encoded")}) == 1
    assert len(list(site.cache.glob("corpora/*/*"))) == 3


@pytest.mark.integration
def test_each_hosts_own_cache_is_built_once(site):
    jsonl(site.path / "a.jsonl", long_texts())
    processes = callers(site, 4, lambda rank: {"MUSTER_CACHE": f"host{rank // 2}"})
    prefixes, sums = zip(*(finish(process)[0].split() for process in processes), strict=True)
    assert (len(set(prefixes)), len(set(sums)), len(site.lines("encoded"))) == (2, 1, 10)


@pytest.mark.integration
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_builder_is_taken_over(site, how):
    site.at_startup("from muster.data.cache import lease; lease.TIMEOUT_SECONDS, lease.HEARTBEAT_SECONDS = 0.5, 0.1")
    jsonl(site.path / "a.jsonl", long_texts(0.99))
    (first,) = callers(site, 1)
    site.wait_at_gate(saved=4)
    (second,) = callers(site, 1, lambda _: {"GO": "call.py"})
    os.killpg(first.pid, how)
    answer, _ = finish(second)
    assert len(site.lines("encoded")) == 5
    if how == signal.SIGSTOP:
        site.open_gate()
        os.killpg(first.pid, signal.SIGCONT)
        assert finish(first)[0] == answer
    assert ids(answer.split()[0]) == expected(long_texts(0.99))
    assert len(list(site.cache.glob("corpora/*/*"))) == 3


@pytest.mark.integration
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_leases_that_do_nothing_cost_only_time(site, name):
    site.at_startup("""
        import contextlib
        from muster.data.cache.lease import Lease
        Lease.try_acquire = lambda self: contextlib.nullcontext(True)
    """)
    rows = [f"{row} GATE" for row in long_texts()]
    jsonl(site.path / name, rows)
    processes = [site.start(name) for _ in range(4)]
    wait_until(lambda: len({worker for worker, _ in site.lines("gated")}) == 4)
    site.open_gate()
    assert {finish(process)[0] for process in processes} == {str(site.out)}
    assert ids(site.out) == expected(rows)


def test_a_holder_on_another_host_lives_while_its_file_changes(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(lease.time, "monotonic", lambda: now[0])
    watcher = lease.Lease(tmp_path / "lease")
    for beat in range(3):
        (tmp_path / "lease.0").write_text(f"elsewhere 1 1 {beat}")
        now[0] += lease.TIMEOUT_SECONDS + 1
        assert watcher.is_held()
    now[0] += lease.TIMEOUT_SECONDS + 1
    with watcher.try_acquire() as held:
        assert held and lease.Lease(tmp_path / "lease").is_held()
    assert not list(tmp_path.iterdir())


def test_what_a_killed_builder_left_goes_when_the_entry_is_made(tmp_path):
    (tmp_path / ".entry.0123.tmp").mkdir()
    entries.build_once(tmp_path / "entry", lambda folder: (folder / "file").touch(), "it")
    assert [path.name for path in tmp_path.glob("*entry*")] == ["entry"]


def test_a_cache_behind_a_broken_link_is_an_error_and_no_endless_wait(tmp_path, cache_folder):
    cache_folder.symlink_to(tmp_path / "unmounted")
    with pytest.raises(data.DataError, match="cannot write to"):
        entries.build_once(cache_folder / "entry", lambda folder: None, "it")


def test_reopening_reads_no_input_yet_a_disguised_edit_is_noticed(tmp_path, monkeypatch, capsys):
    rows = texts(2000)
    path = jsonl(tmp_path / "a.jsonl", rows)
    first = data.prepare(path, tiny())
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "sha256")
        patch.delattr(pool, "run_workers")
        assert data.prepare(path, tiny()).prefix == first.prefix
    before = path.stat()
    rows[1000] = rows[1000].replace("1000", "9999")
    os.utime(jsonl(path, rows), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    assert ids(data.prepare(path, tiny())) == expected(rows)
    assert f"{path} changed" in capsys.readouterr().err


def test_the_key_is_the_content_and_not_the_place(tmp_path):
    here, there = (
        data.prepare(jsonl(folder / "a.jsonl", texts(3)), saved(folder / "tokenizer.json"))
        for folder in (tmp_path / "here", tmp_path / "there")
    )
    assert here.prefix == there.prefix


@pytest.mark.parametrize("output_prefix", [None, "out/web"])
def test_a_rebuild_says_what_changed(tmp_path, monkeypatch, capsys, output_prefix):
    monkeypatch.chdir(tmp_path)

    def said(**options):
        data.prepare("in/*.jsonl", "tokenizer.json", output_prefix=output_prefix, **options)
        return capsys.readouterr().err.strip().partition(" again: ")[2]

    saved(tmp_path / "tokenizer.json")
    jsonl(tmp_path / "in/b.jsonl", texts(2))
    assert said() == ""
    jsonl(tmp_path / "in/a.jsonl", texts(3))
    assert said() == "in/a.jsonl was added"
    (tmp_path / "in/b.jsonl").unlink()
    saved(tmp_path / "tokenizer.json", tiny(300))
    assert said(append_eod=False) == (
        "in/b.jsonl was removed; the tokenizer or its special tokens changed; append_eod is False, not True"
    )
    max(tmp_path.rglob("*.bin"), key=os.path.getmtime).write_bytes(b"")
    assert said(append_eod=False) == "its files are damaged or missing"


def test_a_reader_keeps_its_tokens_when_the_corpus_is_replaced(tmp_path):
    old = data.prepare(jsonl(tmp_path / "a.jsonl", texts(3)), tiny(), output_prefix=tmp_path / "web")
    new = data.prepare(jsonl(tmp_path / "a.jsonl", texts(2)), tiny(), output_prefix=tmp_path / "web")
    assert [each.tolist() for each in old] == expected(texts(3)) and ids(new) == expected(texts(2))
