"""Recovery on several hosts: spares, fewer hosts, late hosts, and preemption."""

import signal

import psutil
import pytest

from tests.support import steps
from tests.support.harness import Live, wait_until
from tests.support.hosts import Rig, muster_on

pytestmark = pytest.mark.integration

IMPORTS = "import muster, socket"
QUICK = ("--host-timeout", "4", "--shutdown-timeout", "1")

# Each rank leaves its place in a file. The job then waits to be let go, in whichever attempt.
PLACES = """
    place = f"{socket.gethostname()} of {os.environ['WORLD_SIZE']}"
    mark(f"attempt{muster.attempt()}-rank{RANK}", place)
    wait("go")
"""


@pytest.fixture
def own_rig(needs_root):
    with Rig(4) as hosts:
        yield hosts


def push(ws, rig, hosts, *flags):
    return Live(ws, *rig.on("n1"), "muster", "run", "--hosts", hosts, "-n", "1", *flags, "train.py")


def join(ws, rig, host, size, *flags):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=n1:29400", "--rdzv-conf=last_call_timeout=0"]
    command = ["muster", "torchrun", f"--nnodes={size}", *meeting, *flags, "train.py"]
    return Live(ws, *rig.on(host), *command, name=f"screen-{host}", env=home(ws, host))


def home(ws, host):
    return {"MUSTER_HOME": str(ws.home / host)}


def places(ws, attempt, ranks):
    names = [f"attempt{attempt}-rank{rank}" for rank in range(ranks)]
    ws.wait_for(*names)
    return [(ws.path / name).read_text() for name in names]


def launcher(job):
    (process,) = psutil.Process(job.process.pid).children()
    return process


def agent(rig, host):
    (process,) = (process for process in rig.processes(host) if process.name() == "muster-agent")
    return process


def earlier(ws, **options):
    return [(each["cause"]["kind"], each["cause"]["hosts"]) for each in ws.why(**options)["earlier_attempts"]]


def test_a_warm_spare_replaces_the_host_that_served_the_store(ws, own_rig):
    body = """
        dist.init_process_group("gloo")
        store = dist.distributed_c10d._get_default_store()
        dist.all_reduce(total := torch.ones(1))
        mark(f"attempt{muster.attempt()}-rank{RANK}", socket.gethostname())
        if muster.attempt() == 1:
            idle()
        print(int(total), store.add(f"starts{RANK}", 1), warm)
        dist.destroy_process_group()
    """
    imports = "warm = 'libtorch' in open('/proc/self/maps').read()\nimport torch, torch.distributed as dist\n" + IMPORTS
    steps.script(ws, body, imports=imports)
    job = push(ws, own_rig, "n2,n3,n4", "--spares", "1", *QUICK)
    assert places(ws, 1, 2) == ["n2", "n3"]
    own_rig.do("off", "n2")
    assert job.finish() == "2 1 True\n" * 2
    assert places(ws, 2, 2) == ["n4", "n3"]
    assert "n4 replaces n2" in job.said
    assert earlier(ws) == [("host-lost", ["n2"])]


def test_a_spare_replaces_a_host_whose_keeper_was_killed(ws, own_rig):
    steps.script(ws, PLACES, imports=IMPORTS)
    job = push(ws, own_rig, "n1,n2,n3", "--spares", "1", *QUICK)
    places(ws, 1, 2)
    own_rig.named("n2", "muster-keeper")[0].kill()
    assert places(ws, 2, 2) == ["n1 of 2", "n3 of 2"]
    job.release("go")
    job.finish()
    assert [hosts for _, hosts in earlier(ws)] == [["n2"]]
    wait_until(lambda: not own_rig.processes("n1", "n2", "n3"))


def test_a_host_that_is_cut_off_has_ended_its_ranks_before_a_spare_starts(ws, own_rig):
    """Two ranks with one number would write the same checkpoint."""
    body = """
        import fcntl
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        fcntl.flock(lock := open(f"lock{RANK}", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
        mark(f"attempt{muster.attempt()}-rank{RANK}", socket.gethostname())
        if muster.attempt() == 1:
            idle()
    """
    steps.script(ws, body, imports=IMPORTS)
    job = push(ws, own_rig, "n1,n2,n3", "--spares", "1", *QUICK)
    places(ws, 1, 2)
    own_rig.do("cut", "n2")
    job.finish()
    assert places(ws, 2, 2) == ["n1", "n3"]


@pytest.mark.parametrize(
    ("error", "failures"), [("ConnectionError('flaky')", 2), ("OSError('uncorrectable ECC error')", 1)]
)
def test_a_spare_replaces_a_host_that_keeps_failing_or_has_a_hardware_error(ws, rig, error, failures):
    body = f"""
        mark(f"attempt{{muster.attempt()}}-rank{{RANK}}", socket.gethostname())
        if socket.gethostname() == "n1":
            raise {error}
        wait("attempt{failures + 1}-rank0")
    """
    steps.script(ws, body, imports=IMPORTS)
    # The one restart that --spares implies must be enough for a hardware error.
    job = push(ws, rig, "n1,n2,n3", "--spares", "1", *(["--max-restarts", "2"] if failures > 1 else []))
    job.finish()
    assert places(ws, failures + 1, 2) == ["n3", "n2"]
    assert "n3 replaces n1, which is at fault" in job.said
    assert earlier(ws) == [("hardware" if "ECC" in error else "exception", ["n1"])] * failures


def test_a_bug_that_follows_its_rank_to_a_spare_ends_the_job(ws, rig):
    steps.script(ws, "if RANK == 1:\n    raise ValueError('bad batch')\nidle()")
    job = push(ws, rig, "n1,n2,n3", "--spares", "1", "--max-restarts", "9")
    job.finish(1)
    verdict = ws.why()
    assert (verdict["attempts"], verdict["cause"]["hosts"]) == (3, ["n3"])
    assert "the same error" in verdict["not_restarted"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_end_of_a_spare_leaves_the_job_alone(ws, rig, number):
    steps.script(ws, PLACES, imports=IMPORTS)
    job = push(ws, rig, "n1,n2,n3", "--spares", "1")
    places(ws, 1, 2)
    agent(rig, "n3").send_signal(number)
    job.says("the spare n3 is gone")
    job.release("go")
    job.finish()
    assert ws.why()["attempts"] == 1


def test_a_range_goes_on_with_fewer_hosts_until_too_few_are_left(ws, rig):
    steps.script(ws, PLACES, imports=IMPORTS)
    job = push(ws, rig, "n1,n2,n3", "--nnodes", "2:3", "--max-restarts", "5", *QUICK)
    assert places(ws, 1, 3) == ["n1 of 3", "n2 of 3", "n3 of 3"]
    agent(rig, "n2").kill()
    assert places(ws, 2, 2) == ["n1 of 2", "n3 of 2"]
    agent(rig, "n3").kill()
    job.finish(1)
    verdict = ws.why()
    assert (verdict["cause"]["kind"], verdict["cause"]["hosts"]) == ("host-lost", ["n3"])
    assert verdict["not_restarted"] == "the job needs 2 hosts, and has 1 left"
    assert earlier(ws) == [("host-lost", ["n2"])]


@pytest.mark.parametrize(
    ("hosts", "flag", "expected"),
    [
        ("nowhere,n2,n3", "--spares=1", ["n2 of 2", "n3 of 2"]),
        ("n1,n2,nowhere", "--spares=1", ["n1 of 2", "n2 of 2"]),
        ("n1,nowhere,n3", "--nnodes=1:3", ["n1 of 2", "n3 of 2"]),
    ],
)
def test_a_host_that_cannot_be_reached_at_the_start_is_done_without(ws, rig, hosts, flag, expected):
    steps.script(ws, PLACES, imports=IMPORTS)
    ws.write("go", "")
    result = muster_on(ws, rig, "run", "--hosts", hosts, "-n", "1", flag, "train.py")
    assert places(ws, 1, 2) == expected
    assert "going on without it" in result.stderr
    assert ws.why()["attempts"] == 1


def test_a_signal_between_attempts_stops_the_job(ws, rig):
    steps.script(ws, PLACES, imports=IMPORTS)
    job = push(ws, rig, "n1,n2,n3", "--spares", "1", *steps.ENDLESS)
    places(ws, 1, 2)
    agent(rig, "n2").kill()
    job.says("so that the ranks on the unreachable host have stopped")
    launcher(job).terminate()
    job.finish(143)
    assert (ws.why()["cause"]["kind"], earlier(ws)) == ("preempted", [("host-lost", ["n2"])])


def test_too_few_hosts_at_the_start_is_a_finding(ws, rig):
    steps.script(ws, PLACES, imports=IMPORTS)
    muster_on(ws, rig, "run", "--hosts", "n1,nowhere,elsewhere", "--spares=1", "train.py", code=1)
    cause = ws.why()["cause"]
    assert (cause["kind"], sorted(cause["hosts"])) == ("check", ["elsewhere", "nowhere"])


SAVES = """
    place = f"{socket.gethostname()} of {os.environ['WORLD_SIZE']}"
    for step in range(1, 10**9):
        if muster.should_stop():
            mark(f"saved{muster.attempt()}-rank{RANK}", step)
            break
        if step == 1:
            mark(f"attempt{muster.attempt()}-rank{RANK}", place)
        if os.path.exists("go"):
            break
        time.sleep(0.002)
"""


def saved_at_one_step(ws, attempt, ranks):
    return len({(ws.path / f"saved{attempt}-rank{rank}").read_text() for rank in range(ranks)}) == 1


def test_a_host_that_is_shut_down_is_replaced_after_a_save(ws, rig):
    steps.script(ws, SAVES, imports=IMPORTS)
    job = push(ws, rig, "n1,n2,n3", "--spares", "1")
    places(ws, 1, 2)
    agent(rig, "n2").terminate()
    assert places(ws, 2, 2) == ["n1 of 2", "n3 of 2"]
    job.release("go")
    job.finish()
    assert saved_at_one_step(ws, 1, 2)
    assert earlier(ws) == [("preempted", ["n2"])]


@pytest.mark.parametrize("target", ["launcher", "n3"])
def test_should_stop_turns_true_at_one_step_on_every_host(ws, rig, target):
    steps.script(ws, steps.APART, imports=IMPORTS)
    job = push(ws, rig, "n1,n2,n3", "--max-restarts", "1")
    ws.wait_for("ready0", "ready1", "ready2")
    (launcher(job) if target == "launcher" else agent(rig, target)).terminate()
    job.says(r"should_stop\(\) returns true")
    job.release("go")
    assert job.finish(143) == "saved at 16\n" * 3
    assert (ws.why()["cause"]["kind"], ws.why()["attempts"]) == ("preempted", 1)


def test_should_stop_turns_true_at_one_step_in_a_joined_job(ws, rig):
    steps.script(ws, steps.APART, imports=IMPORTS)
    jobs = [join(ws, rig, host, "3") for host in ("n1", "n2", "n3")]
    ws.wait_for("ready0", "ready1", "ready2")
    launcher(jobs[1]).send_signal(signal.SIGUSR1)
    jobs[2].says(r"should_stop\(\) returns true")
    jobs[0].release("go")
    assert [job.finish(128 + signal.SIGUSR1) for job in jobs] == ["saved at 16\n"] * 3


def test_a_late_host_joins_at_the_next_attempt_and_uses_no_restart(ws, rig):
    steps.script(ws, SAVES, imports=IMPORTS)
    jobs = [join(ws, rig, "n1", "1:2")]
    assert places(ws, 1, 1) == ["n1 of 1"]
    jobs.append(join(ws, rig, "n2", "1:2"))
    assert places(ws, 2, 2) == ["n1 of 2", "n2 of 2"]
    jobs.append(join(ws, rig, "n3", "1:2"))
    jobs[0].says("n3 has joined, as a spare")
    jobs[0].release("go")
    for job in jobs:
        job.finish()
    assert saved_at_one_step(ws, 1, 1)
    assert [ws.why(env=home(ws, host))["attempts"] for host in ("n1", "n2", "n3")] == [2] * 3


def test_late_hosts_train_with_the_first(ws, rig):
    body = """
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        if total < 2:
            ready()
            idle()
        print(int(total), os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.destroy_process_group()
    """
    steps.script(ws, body, imports="import torch, torch.distributed as dist")
    first = join(ws, rig, "n1", "1:2")
    ws.wait_for("ready0")
    second = join(ws, rig, "n2", "1:2")
    assert [first.finish(), second.finish()] == ["2 0\n"] * 2


def test_a_joined_job_waits_for_a_host_to_take_a_lost_ones_place(ws, rig):
    steps.script(ws, PLACES, imports=IMPORTS)
    first, second = (join(ws, rig, host, "2", "--max-restarts=1", *QUICK) for host in ("n1", "n2"))
    places(ws, 1, 2)
    for process in rig.named("n2", "muster-coord"):
        process.kill()
    first.says("the job needs 2 hosts, and has 1 left; waiting")
    third = join(ws, rig, "n3", "2", "--max-restarts=1", *QUICK)
    assert places(ws, 2, 2) == ["n1 of 2", "n3 of 2"]
    first.release("go")
    first.finish()
    third.finish()
    second.finish(1)
    wait_until(lambda: not rig.processes("n2"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_joined_host_that_is_told_to_stop_leaves_the_rest_to_go_on(ws, rig, number):
    steps.script(ws, PLACES, imports=IMPORTS)
    first = join(ws, rig, "n1", "1:2", "--max-restarts=1")
    places(ws, 1, 1)
    second = join(ws, rig, "n2", "1:2", "--max-restarts=1")
    places(ws, 2, 2)
    launcher(second).send_signal(number)
    second.finish(128 + number)
    assert places(ws, 3, 1) == ["n1 of 1"]
    first.release("go")
    first.finish()
    assert ws.why(env=home(ws, "n2"))["status"] == "stopped"
