"""A disk under the run that does not answer: a FIFO in place of a log, or a frozen file system."""

import os
import re
import resource
import signal
import subprocess
import sys

import pytest

from muster.protocol import events
from muster.runs import writer
from tests.support.harness import Live, wait_until
from tests.support.steps import own_process, script

pytestmark = pytest.mark.integration

_HURRY = """
import sys
from muster.cli import main
from muster.coordinator import disk_process, recorder, screen_queue
screen_queue.STALLED_AFTER = recorder.STALLED_AFTER = recorder._END_SILENCE = recorder._NAME_WAIT = 0.5
disk_process._KEEPS_UP = 0.2
sys.exit(main())
"""
MUSTER = sys.executable, "-c", _HURRY
FLOOD = """
    ready()
    wait("go")
    for _ in range({}):
        sys.stdout.buffer.write((b"x" * 1023 + b"\\n") * 1024)
    sys.stdout.flush()
    mark("printed")
    wait("end")
"""


def block_log(ws):
    """Returns rank 0's log, which cannot be opened until somebody reads it."""
    ws.wait_for("ready0")
    (folder,) = wait_until(lambda: list(ws.home.glob("runs/*/attempt-1")))
    os.mkfifo(log := folder / "rank-0.stdout")
    return log


def peak(process):
    with open(f"/proc/{process.pid}/status") as status:
        return int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) << 10


def test_ranks_and_the_screen_go_on_in_bounded_memory_and_the_loss_is_counted(ws):
    script(ws, FLOOD.format(150))
    with open(shown := ws.path / "shown", "wb") as stdout:
        job = Live(ws, *MUSTER, "run", "train.py", stdout=stdout)
    log = block_log(ws)
    job.release("go")
    wait_until(lambda: shown.stat().st_size == 150 << 20)
    job.says("has not answered for .*; the job goes on")
    assert peak(own_process(job.process, "muster-coord")) < 100 << 20
    counter = ws.start("sh", "-c", f"wc -c <{log}")
    job.says("the run lacks")
    job.release("end")
    job.finish()
    lacks = sum(int(size.replace(",", "")) for size in re.findall(r"lacks ([\d,]+) bytes", job.said))
    assert int(counter.communicate()[0]) + lacks == 150 << 20
    assert "the run lacks" in (log.parent.parent / "events.jsonl").read_text()
    shown.unlink()  # pytest keeps its folders


def test_a_failure_is_acted_on_and_its_verdict_gets_past_a_blocked_log(ws):
    script(ws, "ready(); wait('go'); print('last words', flush=True); wait('end'); idle() if RANK else sys.exit(3)")
    job = Live(ws, *MUSTER, "run", "-n", "2", "train.py")
    block_log(ws)
    job.release("go")
    job.says("has not answered")
    job.release("end")
    assert "last words" in job.finish(3)
    assert "answers again" not in job.said
    assert "may be missing" in job.said
    assert ws.why()["exit_code"] == 3


def test_the_run_is_still_written_after_its_writer_is_killed(ws):
    script(ws, "ready(); wait('go'); print('later')")
    job = Live(ws, "muster", "run", "train.py")
    wait_until(lambda: list(ws.home.glob("runs/*/attempt-1")))
    own_process(job.process, "run-writer").send_signal(signal.SIGKILL)
    job.says("was killed")
    job.release("go")
    job.finish()
    assert (ws.why()["status"], ws.muster("logs").stdout) == ("succeeded", "later\n")


@pytest.fixture
def freeze(ws, needs_root):
    """Puts MUSTER_HOME on a file system of its own, and gives a function that freezes or thaws it."""
    ws.home.mkdir()
    image = ws.path / "image"
    mount = f"truncate -s 400M {image} && mkfs.ext4 -q -O ^has_journal {image} && mount -o loop {image} {ws.home}"
    if subprocess.run(mount, shell=True, capture_output=True).returncode:
        pytest.skip("needs root, e2fsprogs and a loop device")
    yield lambda frozen=True: subprocess.run(["fsfreeze", "-f" if frozen else "-u", ws.home], check=True)
    subprocess.run(["fsfreeze", "-u", ws.home], capture_output=True)
    try:
        wait_until(lambda: not ws.processes(), timeout=10)
    finally:
        subprocess.run(["umount", "--lazy", ws.home], check=True)
        image.unlink()


def test_a_job_ends_on_a_frozen_disk_and_is_not_then_called_failed(ws, freeze):
    script(ws, FLOOD.format(60))
    job = Live(ws, *MUSTER, "run", "--shutdown-timeout", "0.5", "train.py", text=False)
    ws.wait_for("ready0")
    wait_until(lambda: list(ws.home.glob("runs/*/attempt-1")))
    freeze()
    job.release("go")
    ws.wait_for("printed")  # with a screen that nobody reads, too
    job.release("end")
    shown = len(job.finish())
    lost = sum(int(size.replace(",", "")) for size in re.findall(r"([\d,]+) bytes of output are not shown", job.said))
    assert 0 <= shown + lost - (60 << 20) <= 1
    assert "the verdict could not be written" in job.said
    assert "job succeeded" in job.said
    freeze(False)
    verdict = ws.why()
    assert (verdict["status"], verdict["cause"]["kind"]) == ("stopped", "unknown")
    ws.muster("clean", "--all")  # which takes the mark in /dev/shm too


def test_a_job_starts_on_a_frozen_disk_and_its_run_appears_later(ws, freeze):
    script(ws, "print('early'); ready(); wait('go')")
    freeze()
    job = Live(ws, *MUSTER, "run", "train.py")
    ws.wait_for("ready0")
    freeze(False)
    job.release("go")
    job.finish()
    (run,) = os.listdir(ws.home / "runs")
    assert f"run {run}:" in job.said
    assert (ws.why("train")["status"], ws.muster("logs").stdout) == ("succeeded", "early\n")


def test_logs_stay_open_as_far_as_the_limit_allows(tmp_path, monkeypatch):
    opened, original = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *args: opened.append(path) or original(path, *args))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (664, 664))
    run = writer.RunWriter(str(tmp_path), pytest.fail)
    run.begin_attempt(1)
    for _ in range(3):
        run.write_outputs([events.Output(rank, 1, b"line\n") for rank in range(620)])
    run.leave()
    assert len(opened) < 700
    assert {log.read_bytes() for log in tmp_path.glob("attempt-1/rank-*")} == {b"line\n" * 3}


def test_a_file_system_that_reports_no_size_is_not_full():
    with open("/proc/self/status") as file:
        assert writer.has_room(file.fileno())
