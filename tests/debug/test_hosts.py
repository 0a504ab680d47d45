"""`muster debug` for a rank on another host: over ssh, in a rendezvous, under Slurm and on Kubernetes."""

import os
import pty
import re

import pytest

from muster.coordinator.state.actions import LEADER, Send
from muster.coordinator.state.follower import Follower
from muster.job.model import Job, Program
from muster.job.plan import Plan, Rendezvous
from muster.protocol.debugger import DebuggerInput, DebuggerOutput
from tests.debug.test_one_host import PAUSES, read_until
from tests.support.clusters import Login
from tests.support.harness import Live, wait_until
from tests.support.hosts import Rig, muster_on
from tests.support.kubernetes import User, kubernetes_rig
from tests.support.steps import script

TYPED = "import socket\np socket.gethostname(), answer\nc\n"


def printed_command(text):
    return re.search(r"`muster (debug [^`]*)`", text)[1].split()


def converse(ws, rig, *, on_a_terminal):
    """Each prompt must arrive before anything is typed, whatever carries it. The rank is left paused."""
    ours, theirs = pty.openpty() if on_a_terminal else (None, None)
    streams = {"stdin": theirs, "stdout": theirs} if on_a_terminal else {"stdin": -1}
    client = ws.start(*rig.on("n1"), "muster", "debug", "--rank", "1", **streams)
    reading, writing = (ours, ours) if on_a_terminal else (client.stdout.fileno(), client.stdin.fileno())
    read_until(reading, "(Pdb) ")
    os.write(writing, b"p answer * 6\n")
    read_until(reading, "42\r\n(Pdb) " if on_a_terminal else "\n(Pdb) ")
    if on_a_terminal:
        os.write(writing, b"\x04")
    client.communicate(timeout=60)
    assert client.returncode == 0
    for fd in (ours, theirs) if on_a_terminal else ():
        os.close(fd)


def test_a_detached_job_over_ssh(ws, rig):
    script(ws, PAUSES)
    muster_on(ws, rig, "run", "--detach", "--hosts", "n2,n3", "train.py")
    why = wait_until(lambda: "paused" in (said := muster_on(ws, rig, "why").stdout) and said)
    assert "(Pdb) ('n3', 7)" in muster_on(ws, rig, *printed_command(why), input=TYPED).stdout
    muster_on(ws, rig, "wait")
    wait_until(lambda: not ws.processes())


@pytest.mark.parametrize("token", ["secret", None])
def test_joined_hosts_need_the_token(ws, rig, token):
    script(ws, PAUSES)
    flags = "--nnodes=2", "--master-addr=n1", "train.py"
    leader, follower = (
        Live(
            ws, *rig.on(host), "muster", "torchrun", f"--node-rank={n}", *flags, name=host, env={"MUSTER_TOKEN": token}
        )
        for n, host in enumerate(["n1", "n2"])
    )
    leader.says("rank 1 on n2 is paused.*prompt")
    if not token:
        refused = muster_on(ws, rig, "debug", "--rank", "1", input="answer = 0\nc\n", code=1)
        assert "without MUSTER_TOKEN, only `muster debug" in refused.stderr and not refused.stdout
    shown = muster_on(ws, rig, *printed_command(leader.said), host="n1" if token else "n2", input=TYPED).stdout
    assert "(Pdb) ('n2', 7)" in shown
    assert (leader.finish(), follower.finish()) == ("", "answer is 7\n")


@pytest.mark.parametrize("has_token", [True, False])
def test_a_follower_does_not_rely_on_the_leader_to_check_for_the_token(has_token):
    plan = Plan(Job(Program("script", "train.py"), "/"), rendezvous=Rendezvous(2, 2, 29500, 1, has_token=has_token))
    follower, line, shown = Follower(plan, "run", 0), DebuggerInput(1, "line", "p 1"), DebuggerOutput(1, "text", "1")
    actions = follower.handle(LEADER, line, 1) + follower.handle(0, shown, 2)
    assert actions == ([Send(0, line), Send(LEADER, shown)] if has_token else [])


@pytest.mark.slow
def test_from_slurms_login_node(ws, needs_slurm):
    script(ws, PAUSES)
    with Rig(3) as rig:
        login = Login(ws, rig.start_slurm())
        job = login.submit("--nnodes", "2", "-n", "1", "--sbatch=--nodelist=n2,n3", "train.py")
        job.says("rank 1 on n3 is paused.*prompt")
        converse(ws, rig, on_a_terminal=False)
        converse(ws, rig, on_a_terminal=True)
        assert "('n3', 7)" in login.muster(*printed_command(job.said), input=TYPED, code=None).stdout
        assert "answer is 7" in job.finish()

        (ws.path / "done").unlink()
        job = Live(ws, *rig.on("n1"), "srun", "--nodelist=n2,n3", "muster", "run", "-n", "1", "train.py")
        job.says("rank 1 on n3 is paused.*prompt")
        assert "('n3', 7)" in login.muster(*printed_command(job.said), input=TYPED, code=None).stdout
        assert "answer is 7" in job.finish()
        login.leave()


@pytest.mark.slow
def test_from_outside_a_kubernetes_cluster(ws, needs_kubernetes):
    script(ws, PAUSES)
    with kubernetes_rig(3) as rig:
        user = User(ws, rig)
        job = user.submit(*user.flags(), "--nnodes", "2", "train.py")
        job.says("rank 1 on .* is paused.*prompt")
        converse(ws, rig, on_a_terminal=False)
        converse(ws, rig, on_a_terminal=True)
        assert "-1', 7)" in user.muster(*printed_command(job.said), input=TYPED, code=None).stdout
        assert "answer is 7" in job.finish()
        user.leave()
