"""Copying a run's files out of a pod."""

import random

import pytest

from muster.protocol import codec, events
from muster.protocol.verdict import Verdict
from muster.schedulers.kubernetes import record

VERDICT = codec.encode(events.Entry(0, None, Verdict("run", "succeeded", 0, 1, 1.0))) + b"\n"
NOTICE = codec.encode(events.Entry(0, None, events.Notice("hello"))) + b"\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "attempt-1").mkdir()
    (tmp_path / "attempt-1/rank-0.stdout").write_bytes(b"0123456789")
    (tmp_path / "events.jsonl").write_bytes(NOTICE + VERDICT + b'{"cut short')
    return str(tmp_path)


def test_the_verdict_comes_only_after_all_output(run, monkeypatch):
    monkeypatch.setattr(record, "_MOST_AT_ONCE", 4)
    copied, verdict_came_with = {}, None
    for _ in range(4):
        have = {name: len(data) for name, data in copied.items()}
        for name, _, data in record.unpack(record.pack(record.read_new(run, have, is_running=False))).pieces:
            copied[name] = copied.get(name, b"") + data
        if VERDICT in copied["events.jsonl"]:
            verdict_came_with = verdict_came_with or copied["attempt-1/rank-0.stdout"]
    assert (verdict_came_with, copied["events.jsonl"]) == (b"0123456789", NOTICE + VERDICT)


def test_the_verdict_waits_for_the_command_to_end(run):
    assert record.Piece("events.jsonl", 0, NOTICE) in record.read_new(run, {}, is_running=True).pieces


def test_a_log_that_has_lost_the_start_of_the_run_gives_none(run, tmp_path):
    (tmp_path / "pod.out").write_bytes(random.Random(0).randbytes(30_000))
    lines = record.to_log_lines(run)
    assert len(record.from_log("\n".join(["step 1", *lines, "muster: job succeeded"])).pieces) == 3
    assert record.from_log("\n".join(lines[1:])) is None
    assert record.from_log("\n".join(lines[:-1])) is None


@pytest.mark.parametrize("name", ["../outside", "/etc/passwd", "attempt-1/../../x", "kubernetes.json"])
def test_a_pod_can_write_only_a_runs_own_files(name):
    with pytest.raises(ValueError, match="not a run"):
        record.unpack(record.pack(record.Update([record.Piece(name, 0, b"x")])))
