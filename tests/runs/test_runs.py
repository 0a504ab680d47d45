"""The record of a job, and the commands that read it."""

import json
import os
import re
import signal
import stat
import time

import pytest

from muster.protocol import events
from muster.protocol.verdict import Verdict
from muster.runs.writer import RunWriter
from tests.support.harness import wait_until
from tests.support.steps import finish, own_process, script, start

pytestmark = pytest.mark.integration


def newest(ws):
    return ws.home / "runs" / ws.why()["run"]


@pytest.fixture
def failed(ws):
    """The folder of a run in which rank 1 raised."""
    script(
        ws,
        """
        print("out", RANK)
        print("err", RANK, file=sys.stderr)
        ready()
        wait("ready0") if RANK else idle()
        raise ValueError("bad batch")
        """,
    )
    ws.muster("run", "-n", "2", "train.py", code=1)
    return newest(ws)


def test_why_for_a_success(ws):
    script(ws, "")
    stderr = ws.muster("run", "train.py").stderr
    verdict = ws.why()
    assert verdict.items() >= {"status": "succeeded", "exit_code": 0, "attempts": 1, "cause": None}.items()
    assert re.fullmatch(r"\d{4}-\d{4}-train", verdict["run"])
    assert verdict["run"] in stderr
    assert "succeeded" in ws.muster("why").stdout


@pytest.mark.parametrize("command", ["why", "logs", "stop"])
def test_a_run_that_does_not_exist_is_a_usage_error(ws, command):
    assert str(ws.home) in ws.muster(command, code=2).stderr
    script(ws, "")
    ws.muster("run", "train.py")
    stderr = ws.muster(command, "trian", code=2).stderr
    assert "trian" in stderr
    assert ws.why()["run"] in stderr


def test_a_run_is_found_by_its_name_its_script_or_its_folder(ws):
    script(ws, "sys.exit(int(sys.argv[1]))")
    for code, flags in enumerate([(), ("--name", "sweep"), ("--name", "sweep"), ("--name", "big-sweep")], 3):
        ws.muster("run", *flags, "train.py", str(code), code=code)
    assert [ws.why(*name)["exit_code"] for name in [(), ("train",), ("sweep",)]] == [6, 3, 5]
    assert [ws.why(name)["exit_code"] for name in ("train.py", "./src/train.py")] == [3, 3]
    assert len(json.loads(ws.muster("ps", "train.py", "--json").stdout)) == 1
    assert "no run is named 'train.v2'" in ws.muster("clean", "train.v2", code=2).stderr
    folders = list((ws.home / "runs").iterdir())
    assert sorted(ws.why(folder.name)["exit_code"] for folder in folders) == [3, 4, 5, 6]
    moved = (ws.home / "runs" / ws.why("train")["run"]).rename(ws.path / "from-a-colleague")
    assert ws.why(moved.name)["exit_code"] == 3


@pytest.mark.parametrize("name", ["../../out", "lr=3e-4 (é)", "x" * 300, "-x"], ids=["path", "symbols", "long", "dash"])
def test_any_name_gives_a_run_inside_the_home(ws, name):
    script(ws, "")
    ws.muster("run", f"--name={name}", "train.py")
    (folder,) = (ws.home / "runs").iterdir()
    assert ws.why("--", name)["run"] == folder.name


def test_jobs_started_together_get_a_run_each(ws):
    script(ws, "print(sys.argv[1])")
    jobs = [ws.start("muster", "run", "train.py", str(number)) for number in range(4)]
    assert [finish(job)[0] for job in jobs] == [0] * 4
    logs = [ws.muster("logs", folder.name).stdout for folder in (ws.home / "runs").iterdir()]
    assert sorted(logs) == ["0\n", "1\n", "2\n", "3\n"]


@pytest.mark.parametrize(("variable", "below"), [("XDG_STATE_HOME", "muster"), ("HOME", ".local/state/muster")])
def test_the_default_home_follows_xdg(ws, variable, below):
    script(ws, "")
    env = {"MUSTER_HOME": None, "XDG_STATE_HOME": None, variable: str(ws.path)}
    ws.muster("run", "train.py", env=env)
    assert (ws.path / below / "runs" / ws.why(env=env)["run"]).is_dir()


def test_logs_label_every_rank_or_give_one_plainly(ws, failed):
    lines = ws.muster("logs").stdout.splitlines()
    assert {"[rank 0] out 0", "[rank 0] err 0", "[rank 1] out 1", "[rank 1] ValueError: bad batch"} <= set(lines)
    assert all(line.startswith("[rank ") for line in lines)
    assert sorted(ws.muster("logs", "--rank", "0").stdout.splitlines()) == ["err 0", "out 0"]
    assert "ranks 0, 1" in ws.muster("logs", "--rank", "2", code=2).stderr


def test_each_attempt_has_its_own_logs(ws):
    script(ws, "again = os.path.exists('tried'); print('second' if again else 'first'); mark('tried'); exit(not again)")
    ws.muster("run", "--max-restarts", "1", "train.py")
    assert ws.why()["attempts"] == 2
    assert ws.muster("logs").stdout == "first\nsecond\n"
    assert ws.muster("logs", "--attempt", "1").stdout == "first\n"
    ws.muster("logs", "--attempt", "3", code=2)


def test_logs_into_a_closed_pipe_end_quietly(ws):
    script(ws, "for number in range(100_000): print(number)")
    ws.muster("run", "train.py")
    result = ws.run("bash", "-o", "pipefail", "-c", "muster logs | head -1")
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_logs_that_could_not_be_saved_are_an_error(ws, failed):
    result = ws.run("sh", "-c", "muster logs >/dev/full")
    assert result.returncode != 0
    assert "Traceback" not in result.stderr


def test_logs_survive_the_loss_of_their_order(ws, failed):
    before = sorted(ws.muster("logs").stdout.splitlines())
    os.truncate(failed / "attempt-1/order", 13)
    assert sorted(ws.muster("logs").stdout.splitlines()) == before


def test_a_live_run_can_be_read(ws):
    script(ws, "print('step', RANK); ready(); wait('go')")
    job = start(ws)
    assert ws.why().items() >= {"status": "running", "exit_code": None, "cause": None}.items()
    wait_until(lambda: ws.muster("logs", "--rank", "1").stdout == "step 1\n")
    ws.write("go", "")
    assert finish(job)[0] == 0


def test_a_run_whose_screen_and_coordinator_died_is_not_running(ws):
    script(ws, "ready(); idle()")
    job = start(ws)
    coordinator = own_process(job, "muster-coord")
    job.send_signal(signal.SIGSTOP)
    coordinator.kill()
    job.kill()
    wait_until(lambda: not ws.processes())
    verdict = ws.why()
    assert (verdict["status"], verdict["cause"]["kind"]) == ("failed", "unknown")


def test_a_recorded_success_stands_if_the_coordinator_is_then_killed(ws):
    script(ws, "print('x' * 5_000_000); ready()")
    job = start(ws, ranks=1)  # unread, the output keeps the coordinator waiting
    wait_until(lambda: ws.why()["status"] == "succeeded")
    own_process(job, "muster-coord").kill()
    assert (finish(job)[0], ws.why()["status"]) == (0, "succeeded")


def rewrite(folder, change):
    log = folder / "events.jsonl"
    entries = change([json.loads(line) for line in log.read_text().splitlines()])
    log.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))


def test_another_host_tells_by_the_heartbeat_whether_a_run_is_alive(ws):
    script(ws, "ready(); wait('go')")
    job = start(ws)
    folder = newest(ws)
    elsewhere = {"machine": "elsewhere", "endpoint": "out-of-reach", "node": "node-b"}
    rewrite(folder, lambda entries: [entries[0] | elsewhere, *entries[1:]])
    assert ws.why()["status"] == "running"
    assert "was started on node-b" in ws.muster("stop", code=1).stderr

    coordinator = own_process(job, "muster-coord")
    coordinator.suspend()
    os.utime(folder / "alive", (time.time() - 3600,) * 2)
    status = ws.why()["status"]
    coordinator.resume()
    assert status == "failed"
    wait_until(lambda: ws.why()["status"] == "running")
    ws.write("go", "")
    assert finish(job)[0] == 0


def test_junk_and_unknown_events_in_the_log_are_passed_over(ws, failed):
    before = ws.why()
    rewrite(failed, lambda entries: [entry | {"added_later": [1]} for entry in entries])
    first, *rest = (failed / "events.jsonl").read_bytes().splitlines(keepends=True)
    junk = b'\0\0\xff\n\n[1]\n{"at":1,"is":"Invented"}\n{"at":1,"is":"Verdict","run":5}\n'
    (failed / "events.jsonl").write_bytes(b"".join([first, junk, *rest, junk, b'{"at":']))
    assert ws.why() == before
    assert "bad batch" in ws.muster("logs").stdout


@pytest.mark.parametrize(
    ("keep", "status"),
    [(lambda data: data[:-20], "failed"), (lambda data: data[:20], "stopped"), (lambda _: b"", "stopped")],
    ids=["end", "most", "all"],
)
def test_a_log_that_was_cut_short_claims_no_cause(ws, failed, keep, status):
    log = failed / "events.jsonl"
    log.write_bytes(keep(log.read_bytes()))
    verdict = ws.why()
    assert (verdict["status"], verdict["cause"]["kind"]) == (status, "unknown")
    assert "Traceback" not in ws.muster("logs").stderr


def test_logs_are_found_when_the_event_log_is_lost(ws, failed):
    (failed / "events.jsonl").write_bytes(b"")
    assert "bad batch" in ws.muster("logs").stdout


@pytest.mark.parametrize("change", [{}, {"program": ["train.py"]}], ids=["same-fields", "other-fields"])
def test_a_later_format_asks_for_an_upgrade(ws, failed, change):
    rewrite(failed, lambda entries: [entries[0] | change | {"format": entries[0]["format"] + 1}, *entries[1:]])
    for command in ("why", "logs"):
        assert "upgrade" in ws.muster(command, code=1).stderr


def test_a_later_coordinator_can_reopen_a_run_and_add_an_attempt(ws, failed):
    with open(failed / "events.jsonl", "ab") as log:
        log.write(b'{"at":')
    writer = RunWriter(str(failed), pytest.fail, attempts=1)

    def record(event):
        writer.write(events.Entry(time.time(), None, event))

    record(events.RunOpened(1, failed.name, "train.py", str(ws.path), machine="elsewhere"))
    assert ws.why()["status"] == "running"
    record(events.Planned(2, (events.PlannedHost("node-b", 0, 1),)))
    writer.write_output(events.Output(0, 1, b"resumed\n"))
    record(Verdict(failed.name, "succeeded", 0, 2, 1.0))
    assert ws.why().items() >= {"status": "succeeded", "attempts": 2}.items()
    assert "resumed" in ws.muster("logs", "--attempt", "2").stdout
    assert "bad batch" in ws.muster("logs", "--attempt", "1").stdout


def test_the_record_is_private_and_holds_no_value_that_came_from_the_shell(ws):
    script(ws, "assert len(os.environ['GIVEN'] + os.environ['CARRIED']) == 18\nraise ValueError")
    env = {"CARRIED": "hunter2-b", "INHERITED": "hunter2-c"}
    result = ws.muster("run", "--env", "GIVEN=typed-out", "--env", "CARRIED", "train.py", env=env, code=1)
    assert ws.why()["cause"]["summary"] == "ValueError"
    assert "hunter2" not in result.stderr
    assert not [path for path in ws.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert stat.S_IMODE(newest(ws).stat().st_mode) == 0o700
