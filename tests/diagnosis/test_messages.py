"""The exact text of each kind of verdict, and of stall reports. Update it with `pytest --inline-snapshot=fix`."""

# ruff: noqa: E501

import signal

from inline_snapshot import snapshot

from muster.coordinator.state.actions import Record, Send
from muster.coordinator.state.machine import StateMachine
from muster.display import messages
from muster.job.model import Job, Program
from muster.job.plan import Host, Plan
from muster.protocol import commands, events
from muster.protocol.events import Exited, Raised, RankStatus
from muster.protocol.stacks import Collective, Error, Frame, OomKill, PendingRendezvous, ProcessGroup, Stack
from muster.protocol.verdict import Verdict

HOSTS = ("node-a", "node-b")
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
BAD_BATCH = Error(
    "ValueError", "bad batch 1412", (Frame("/work/train.py", 88, "step", 'raise ValueError(f"bad batch {i}")'),)
)


def inside(call, line=91):
    return Frame("/work/train.py", line, "step", f"dist.{call}(x)"), Frame(C10D, 3000, call, "work.wait()")


LOST_PEER = Error("RuntimeError", "[gloo/transport/tcp/pair.cc:547] Connection closed by peer", inside("all_reduce"))


def waiting(rank, call="all_reduce", line=91):
    group = ProcessGroup("0", recent=(Collective(5, call, unfinished=True),))
    return Stack(rank, inside(call, line), groups=(group,), alone=True, blocked=True)


def sleeping(rank):
    group = ProcessGroup("0", recent=(Collective(4, "all_reduce"),))
    return Stack(rank, (Frame("/work/train.py", 40, "read_shard", "time.sleep(1)"),), groups=(group,))


class FakeJob:
    """The coordinator's state machine, with two hosts of two ranks each and a clock that the test moves."""

    def __init__(self, findings=(), **settings):
        plan = Plan(Job(Program("script", "train.py"), "/work", **settings), tuple(map(Host, HOSTS)))
        self.machine, self.now, self.actions = StateMachine(plan, "1225-1041-train", 0), 0, []
        self.live = {0, 1, 2, 3}
        for host, name in enumerate(HOSTS):
            self.send(host, events.Arrived(name, 2))
            self.send(host, events.Checked(findings))
        self.send(0, events.StoreOpened("10.0.0.1", 29500))

    def send(self, host, event):
        self.actions += self.machine.handle(host, event, self.now)

    def report(self, *rank_events):
        for event in rank_events:
            self.send(event.rank // 2, event)
            if isinstance(event, Exited):
                self.live.discard(event.rank)

    def wait(self, seconds):
        self.now += seconds
        self.actions += self.machine.tick(self.now)

    def sent(self, kind):
        return [each.message for each in self.actions if isinstance(each, Send) and isinstance(each.message, kind)]

    def recorded(self, kind):
        return [each.event for each in self.actions if isinstance(each, Record) and isinstance(each.event, kind)]

    def stall(self, seconds, *stacks):
        """Send heartbeats without progress, and answer each request for stacks, until the ranks are stopped."""
        statuses = [RankStatus(each.rank, moves=9, waiting=each.blocked or each.joining) for each in stacks]
        for _ in range(seconds):
            requests = len(self.sent(commands.AskStacks))
            for host in range(len(HOSTS)):
                self.send(host, events.Heartbeat(tuple(each for each in statuses if each.rank // 2 == host)))
            self.wait(1)
            if len(self.sent(commands.AskStacks)) > requests:
                self.report(*stacks)
            if self.sent(commands.Stop):
                return

    def announcements(self):
        return "\n".join(messages.announcement(event, 1) for event in self.recorded(events.Announcement))

    def verdict(self, kind):
        """Let the remaining ranks be stopped, and return the last screen, after checking the cause's kind."""
        for _ in range(10):
            if not self.sent(commands.Stop):
                self.wait(1)
        self.report(*(Exited(rank, -signal.SIGTERM, signalled=True) for rank in sorted(self.live)))
        for host in range(len(HOSTS)):
            self.send(host, events.Cleared())
        (verdict,) = self.recorded(Verdict)
        assert (verdict.cause and verdict.cause.kind) == kind
        return f"{messages.verdict(verdict)}\n[exit code {verdict.exit_code}]"


def test_success():
    job = FakeJob()
    job.now = 252
    job.report(*(Exited(rank, 0) for rank in range(4)))
    assert job.verdict(None) == snapshot("""\
muster: job succeeded after 4m12s
[exit code 0]\
""")


def test_an_exception():
    job = FakeJob()
    job.report(Raised(0, LOST_PEER), Raised(3, BAD_BATCH), Exited(3, 1), Exited(0, 1))
    assert job.verdict("exception") == snapshot("""\
muster: job failed after 1s: rank 3 on node-b raised ValueError

  train.py:88 in step
      raise ValueError(f"bad batch {i}")
  ValueError: bad batch 1412

  Rank 0 then lost its connection. Ranks 1, 2 were stopped.
  Full traceback and logs: muster logs 1225-1041-train --rank 3
[exit code 1]\
""")


def test_an_exit_code():
    job = FakeJob()
    job.report(Exited(1, 3, tail="no such config: big.yaml\n"))
    assert job.verdict("exit") == snapshot("""\
muster: job failed after 1s: rank 1 on node-a exited with code 3

  Its last lines on stderr:
      no such config: big.yaml

  Ranks 0, 2, 3 were stopped.
  Logs: muster logs 1225-1041-train --rank 1
[exit code 3]\
""")


def test_a_signal():
    job = FakeJob()
    job.report(Exited(2, -signal.SIGKILL))
    assert job.verdict("signal") == snapshot("""\
muster: job failed after 0s: rank 2 on node-b was killed by SIGKILL

  Muster did not send that signal.
  The kernel reports no kill for lack of memory; an operator or a scheduler may have sent it.

  Ranks 0, 1, 3 were stopped.
  Logs: muster logs 1225-1041-train --rank 2
[exit code 137]\
""")


def test_a_crash():
    dump = "Fatal Python error: Segmentation fault\n\nCurrent thread 0x1 (most recent call first):\n"
    job = FakeJob()
    job.report(Exited(2, -signal.SIGSEGV, tail=f'{dump}  File "/work/train.py", line 61 in forward\n'))
    assert job.verdict("signal") == snapshot("""\
muster: job failed after 0s: rank 2 on node-b crashed with SIGSEGV

  Python stack, innermost last:
      train.py:61 in forward

  Ranks 0, 1, 3 were stopped.
  Logs: muster logs 1225-1041-train --rank 2
[exit code 139]\
""")


def test_a_host_out_of_memory():
    job = FakeJob()
    job.report(Exited(2, -signal.SIGKILL, peak=30 << 30, memory=OomKill("cgroup", 32 << 30, 32 << 30)))
    assert job.verdict("out-of-memory") == snapshot("""\
muster: job failed after 0s: rank 2 on node-b was killed by the kernel: out of memory

  The kernel counted a kill for lack of memory at that moment; its peak was 30.0 GiB, and the cgroup limit is 32.0 GiB.
  All processes in the cgroup together peaked at 32.0 GiB.

  Ranks 0, 1, 3 were stopped.
  hint: load less on each rank, use fewer ranks or DataLoader workers, or ask for more memory
  Logs: muster logs 1225-1041-train --rank 2
[exit code 137]\
""")


def test_a_gpu_out_of_memory():
    frames = (Frame("/work/train.py", 61, "step", "loss = model(batch)"),)
    job = FakeJob()
    job.report(Raised(2, Error("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB.", frames)))
    assert job.verdict("out-of-memory") == snapshot("""\
muster: job failed after 1s: rank 2 on node-b raised OutOfMemoryError

  train.py:61 in step
      loss = model(batch)
  OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.

  Ranks 0, 1, 3 were stopped.
  hint: use a smaller batch, activation checkpointing or sharding, and look for other processes on the GPU with nvidia-smi
  Logs: muster logs 1225-1041-train --rank 2
[exit code 1]\
""")


def test_an_early_exit():
    job = FakeJob()
    job.report(Exited(1, 0), Raised(0, LOST_PEER), Exited(0, 1), Raised(2, LOST_PEER), Exited(2, 1))
    assert job.verdict("early-exit") == snapshot("""\
muster: job failed after 3s: rank 1 on node-a exited with code 0 while other ranks still needed it

  As a result, rank 0 failed:
  train.py:91 in step
      dist.all_reduce(x)
  RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer

  Rank 2 then lost its connection. Rank 3 was stopped.
  hint: every rank must make the same collective calls: look for an early exit, or fewer batches on one rank
  Logs: muster logs 1225-1041-train --rank 1
[exit code 1]\
""")


def test_a_lost_connection_with_no_cause():
    job = FakeJob()
    job.report(Raised(0, LOST_PEER), Exited(0, 1))
    assert job.verdict("unknown") == snapshot("""\
muster: job failed after 3s: rank 0 lost the connection to another rank; ranks 1-3 reported nothing

  Rank 0 raised RuntimeError:
  train.py:91 in step
      dist.all_reduce(x)
  raised at torch/distributed/distributed_c10d.py:3000 in all_reduce
  RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer

  Logs: muster logs 1225-1041-train --rank 1
[exit code 1]\
""")


def test_a_hang():
    job = FakeJob(hang_timeout=30)
    job.stall(60, waiting(0), waiting(1), sleeping(2), waiting(3))
    assert job.verdict("hang") == snapshot("""\
muster: job failed after 30s: no progress for 30s: rank 2 on node-b never entered all_reduce #5, and sleeps in train.py:40 in read_shard

  ranks 0, 1, 3 wait in all_reduce #5 (train.py:91)
  rank 2 on node-b never entered it, and sleeps in train.py:40 in read_shard

  hint: if it is only slow, raise --hang-timeout
  Logs: muster logs 1225-1041-train --rank 2
[exit code 1]\
""")


def test_a_mismatch():
    job = FakeJob()
    job.stall(60, waiting(0), waiting(1), waiting(2), waiting(3, "barrier", 95))
    assert job.verdict("mismatch") == snapshot("""\
muster: job failed after 4s: rank 3 on node-b made a collective call that cannot match

  ranks 0-2 wait in all_reduce #5 (train.py:91)
  rank 3 on node-b waits in barrier #5 (train.py:95)
  collective #5 cannot match: rank 3 called barrier; ranks 0-2 called all_reduce

  hint: every rank of a group must make the same calls, in the same order, with tensors of the same size
  Logs: muster logs 1225-1041-train --rank 3
[exit code 1]\
""")


def test_a_lost_host():
    job = FakeJob()
    job.send(1, events.HostLost("the host did not respond for 6s (--host-timeout)", fell_silent=True))
    assert job.verdict("host-lost") == snapshot("""\
muster: job failed after 0s: lost node-b: the host did not respond for 6s (--host-timeout)

  Logs: muster logs 1225-1041-train --rank 2
[exit code 1]\
""")


def test_a_refusal_by_preflight():
    job = FakeJob(findings=(events.Finding("wrong", "there is no script train.py in /work", "check the path"),))
    assert job.verdict("check") == snapshot("""\
muster: job failed after 0s: 1 problem found before the start

  node-a, node-b: there is no script train.py in /work
    hint: check the path
[exit code 2]\
""")


def test_a_failed_setup():
    job = FakeJob()
    job.report(
        Exited(0, 1, tail="ERROR: no matching distribution\n", command=Frame("task.yaml", 4, "setup", "pip install x"))
    )
    assert job.verdict("setup") == snapshot("""\
muster: job failed after 1s: node-a failed in `setup`: the command at task.yaml:4 exited with code 1

  task.yaml:4 in setup
      pip install x
  Its last lines on stderr:
      ERROR: no matching distribution

  hint: if this command may fail, add `|| true` to it
  Logs: muster logs 1225-1041-train --rank 0
[exit code 1]\
""")


def test_ctrl_c():
    job = FakeJob()
    job.send(None, events.Interrupted(signal.SIGINT))
    assert job.verdict("interrupted") == snapshot("""\
muster: job stopped after 0s: interrupted by Ctrl-C (SIGINT)
[exit code 130]\
""")


def test_sigterm_is_not_called_a_preemption():
    job = FakeJob()
    job.send(None, events.Interrupted(signal.SIGTERM))
    for host in range(len(HOSTS)):
        job.send(host, events.ShouldStopHeld(0))
    assert job.verdict("preempted") == snapshot("""\
muster: job stopped after 0s: received SIGTERM
[exit code 143]\
""")


def test_a_stall_and_its_end():
    job = FakeJob()
    job.stall(72, waiting(0), waiting(1), sleeping(2), waiting(3))
    job.send(1, events.Heartbeat((RankStatus(2, moves=10),)))
    assert job.announcements() == snapshot("""\
muster: no progress for 60s: ranks 0, 1, 3 wait in all_reduce #5 (train.py:91)
  rank 2 on node-b never entered it, and sleeps in train.py:40 in read_shard
muster: the job is moving again, after 1m12s\
""")


def test_a_stall_in_the_rendezvous():
    def joining(rank):
        frames = (Frame("/work/train.py", 12, "main"), Frame(C10D, 1700, "init_process_group"))
        return Stack(rank, frames, joining=True, rendezvous=PendingRendezvous("10.0.0.1", "29500", rank, size=8))

    job = FakeJob()
    job.stall(65, *map(joining, range(4)))
    assert job.announcements() == snapshot("""\
muster: no progress for 60s: ranks 0-3 wait in init_process_group (train.py:12)
  the ranks wait for a world size of 8, and the job has 4 ranks
  hint: unless other processes are to join, start 8 ranks, or use the launcher's WORLD_SIZE\
""")


def test_a_straggler():
    assert messages.announcement(events.Straggling((2,), ("node-b",), 0.4), 1) == snapshot(
        "muster: rank 2 on node-b is steadily the last to arrive at collectives: the others spend about 40% of their time waiting for it"
    )
