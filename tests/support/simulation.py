"""Hosts that obey the coordinator's state machine, late or never, while chance brings every kind of trouble."""

import collections
import random
import signal

from muster.coordinator.state.actions import Record
from muster.coordinator.state.machine import StateMachine
from muster.coordinator.state.restarts import NO_HISTORY
from muster.job.conventions import TORCHRUN
from muster.job.model import SAVE_GRACE, Job, Program
from muster.job.plan import Host, Plan, Rendezvous
from muster.protocol import commands, events
from muster.protocol.events import Exited, Raised
from muster.protocol.hardware import Fault, HealthReport, MemoryFreed
from muster.protocol.snapshots import HeldSnapshot, SnapshotId, SnapshotsHeld, SnapshotWritten, WriteSnapshot
from muster.protocol.stacks import Collective, Error, Frame, ProcessGroup, Stack
from muster.protocol.verdict import Verdict

BUG = Error("ValueError", "bad batch", (Frame("/work/train.py", 88, "step"),))
LOST_PEER = Error("RuntimeError", "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.2]:4000")
OLD_NEWS = Error("OldNews", "from the last attempt", (Frame("/work/train.py", 9, "step"),))
LOST_GPU = Fault("fatal", "GPU 0", "is lost", (0,), persists=True)

_ASLEEP = (Frame("/work/train.py", 40, "read_shard", "time.sleep(1)"),)
_C10D = "/env/torch/distributed/distributed_c10d.py"


def random_plan(chance, **fixed):
    settings = {
        "max_restarts": chance.choice([0, 1, 3]),
        "hang_warn": 4,
        "hang_timeout": chance.choice([None, 8]),
        "shutdown_timeout": chance.choice([None, 2]),
        "host_timeout": chance.choice([5, 60]),
    }
    job = Job(Program("script", "train.py"), "/work", **settings | fixed)
    if chance.random() < 0.35:
        return Plan(
            job._replace(conventions=TORCHRUN), rendezvous=Rendezvous(chance.choice([1, 2]), 3, 29400, None, 60)
        )
    hosts = tuple(Host(f"h{index}", local=False) for index in range(4))
    return Plan(job, hosts, spares=chance.randrange(3), min_hosts=chance.choice([None, 1]))


class Agent:
    """Two ranks. What it says arrives in order, some time later."""

    def __init__(self, name, *, has_gpus=False):
        arrived = events.Arrived(name, 2, checks_health=has_gpus)
        self.outbox = collections.deque([events.Preparing("reading"), arrived, events.Checked()])
        self.has_gpus, self.has_lost_a_gpu, self.has_told_of_it = has_gpus, False, False
        self.holds_memory_for = 0.0  # its GPU memory outlasts its ranks for this long
        self.memory_freed_at = None
        self.inbox = collections.deque()
        self.paused_until = (
            0.0  # stopped, or held up by a slow disk: it neither hears nor says anything, but is not lost
        )
        self.unkillable_for = 0.0  # its ranks outlive SIGKILL for this long
        self.freed_at = None
        self.live, self.finished = set(), set()
        self.cut_at = None  # from then on it hears and says nothing
        self.gone_at = None  # when both ends knew that its stream had ended
        self.calls = self.stop_at = 0
        self.held = self.has_begun = False
        self.snapshot = None  # its own parts, and copies of the next two
        self.saved = {}  # the call at which each rank left through should_stop

    @property
    def is_in_touch(self):
        return self.cut_at is None and self.gone_at is None

    def end(self, rank, status, *, signalled=False):
        self.live.remove(rank)
        self.outbox.append(Exited(rank, status, signalled, told=0 < self.stop_at <= self.calls))
        if status == 0 and not signalled:
            self.finished.add(rank)
        if status >= 0 and 0 < self.stop_at <= self.calls:
            self.saved[rank] = self.calls


class Cluster:
    def __init__(self, plan, chance, history=NO_HISTORY):
        self.job, self.chance, self.now = plan.job, chance, 0.0
        self.host_range, self.has_rendezvous = plan.host_range, plan.rendezvous is not None
        self.machine = StateMachine(plan, "run", 0, history)
        self.agents, self.recorded, self.starts = {}, [], []
        self.calls_should_stop = chance.random() < 0.5
        self.has_gpus = chance.random() < 0.5
        self.stuck = None  # what the odd rank does, while the job stands still
        self.moves = 0
        self.plan = None
        if self.has_rendezvous:
            self.agents[0] = Agent("h0", has_gpus=self.has_gpus)
            self.join()
            self.tell(None, events.RendezvousComplete(2))
        else:
            self.agents = {index: Agent(host.name, has_gpus=self.has_gpus) for index, host in enumerate(plan.hosts)}
        for host in self._any(list(self.agents)) * (chance.random() < 0.2):  # a slow disk holds up its start
            self.tell(host, self.agents[host].outbox.popleft())
            self.agents[host].paused_until = chance.choice([3, 20, 100])
        self.deliver(1)

    def said(self, kind):
        return [event for event in self.recorded if isinstance(event, kind)]

    def tell(self, host, event):
        self._act(self.machine.handle(host, event, self.now))

    def deliver(self, share):
        """Each host's next message has this chance of arriving."""
        for host, agent in self.chance.sample(sorted(self.agents.items()), len(self.agents)):
            is_awake = self.now >= agent.paused_until
            while agent.inbox and is_awake:
                self._carry_out(agent, agent.inbox.popleft())
            if agent.freed_at is not None and self.now >= agent.freed_at:
                agent.freed_at, agent.live = None, set()
                agent.outbox.append(events.Cleared())
            if agent.memory_freed_at is not None and self.now >= agent.memory_freed_at:
                agent.memory_freed_at = None
                agent.outbox.append(MemoryFreed())
            while agent.outbox and agent.is_in_touch and is_awake and self.chance.random() < share:
                event = agent.outbox.popleft()
                agent.has_told_of_it |= isinstance(event, HealthReport) and event.is_fatal
                self.tell(host, event)
            if agent.gone_at is None and agent.cut_at is not None and self.now >= agent.cut_at + self.job.host_timeout:
                agent.gone_at = self.now
                self.tell(host, events.HostLost("silent"))

    def wait(self, seconds):
        end = self.now + seconds
        for _ in range(10_000):
            if (due := self.machine.deadline) is None or due > end:
                self.now = end
                return
            self.now = max(self.now, due)
            self._act(self.machine.tick(self.now))
        raise AssertionError("the machine keeps asking for a tick, and does nothing with it")

    def step(self):
        self.moves += self.stuck is None
        for agent in self._running():
            may_call = agent.calls < agent.stop_at if agent.stop_at else not agent.held
            agent.calls += self.calls_should_stop and self.stuck is None and may_call and self.chance.random() < 0.7
            told = 0 < agent.stop_at <= agent.calls
            vitals = (
                events.RankStatus(rank, self.moves, self._call_of(rank) is not None, told=told, listens=agent.calls > 0)
                for rank in agent.live
            )
            agent.outbox.append(events.Heartbeat(tuple(vitals)))
            if told and self.chance.random() < 0.5:
                agent.end(min(agent.live), 0)

    # Trouble

    def finish(self):
        for agent in self._running():
            agent.end(min(agent.live), 0)

    def fail(self):
        for agent in self._any(self._running()):
            rank = self.chance.choice(sorted(agent.live))
            if error := self.chance.choice([BUG, LOST_PEER, None]):
                agent.outbox.append(Raised(rank, error))
            agent.end(rank, 1 if error else self.chance.choice([3, -9, -11, -15]))

    def stall(self):
        self.stuck = self.chance.choice(["sleep", "sleep", "broadcast", None])

    def pause(self):
        for host in self._any(self._remote()):
            self.agents[host].paused_until = self.now + self.chance.choice([2, 7, 12])

    def wedge(self):
        for agent in self._any(self._running()):
            agent.unkillable_for = self.chance.choice([10, 1000])

    def lose_a_gpu(self):
        for agent in self._any([agent for agent in self.agents.values() if agent.has_gpus]):
            agent.has_lost_a_gpu = True
            if agent in self._running():
                agent.end(min(agent.live), -6)

    def hold_memory(self):
        for agent in self._any(self._running()):
            agent.holds_memory_for = self.chance.choice([10, 1000])

    def lose(self):
        for host in self._any(self._remote()):
            self.agents[host].gone_at = self.now
            self.tell(host, events.HostLost("gone"))

    def cut(self):
        for host in self._any(self._remote()):
            self.agents[host].cut_at = self.now

    def join(self):
        if self.has_rendezvous:
            host = len(self.agents)
            self.agents[host] = Agent(f"h{host}", has_gpus=self.has_gpus)
            self.tell(host, events.Joined(f"h{host}", "run", f"10.0.0.{host}", "10.0.0.100"))

    def signal_a_host(self):
        for host in self._any(self._remote()):
            number = self.chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
            self.agents[host].outbox.append(events.Interrupted(number))

    def signal_the_launcher(self):
        self.tell(None, events.Interrupted(self.chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])))

    def _any(self, choices):
        return self.chance.sample(choices, min(len(choices), 1))

    def _remote(self):
        return [host for host, agent in self.agents.items() if agent.is_in_touch and (host or not self.has_rendezvous)]

    def _running(self):
        return [agent for agent in self.agents.values() if agent.live and agent.is_in_touch and agent.freed_at is None]

    def _call_of(self, rank):
        if self.stuck is None or (rank == 1 and self.stuck == "sleep"):
            return None
        return self.stuck if rank == 1 else "all_reduce"

    def _stack(self, rank):
        if (call := self._call_of(rank)) is None:
            return Stack(rank, _ASLEEP, groups=(ProcessGroup("0", (), (Collective(4, "all_reduce"),)),))
        group = ProcessGroup("0", (), (Collective(5, call, unfinished=True),))
        frames = (*_ASLEEP, Frame(_C10D, 1, call, "work.wait()"))
        return Stack(rank, frames, groups=(group,), alone=True, blocked=True)

    # Obeying

    def _act(self, actions):
        for action in actions:
            assert not self.said(Verdict), f"{action} came after the verdict"
            if not isinstance(action, Record):
                self._obey(action.host, action.message)
                continue
            self.recorded.append(action.event)
            if isinstance(action.event, events.Planned):
                self.plan, self.stuck = action.event, None
                self._check_that_old_ranks_are_gone()
        assert self.machine.is_done or self.machine.deadline is not None, "an endless wait"

    def _check_that_old_ranks_are_gone(self):
        for host, agent in self.agents.items():
            if agent.freed_at is not None:
                is_used = agent.is_in_touch and host in [each.stream for each in self.plan.hosts]
                assert not is_used, "an attempt began on a host whose devices were still held"
            elif agent.live and agent.gone_at is None and self.now < agent.paused_until + 1:
                pass  # it was given up on, and ends its ranks as soon as it wakes
            elif agent.live:  # left alone, it ends them itself
                assert not agent.is_in_touch
                alone_at = agent.gone_at if agent.cut_at is None else agent.cut_at + self.job.host_timeout
                assert self.now >= alone_at + self.job.grace(failed=True)
            agent.live, agent.finished, agent.saved = set(), set(), {}

    def _obey(self, host, command):
        agent = self.agents[host]
        if isinstance(command, commands.Start):
            self.starts.append((host, command.placement))
        if isinstance(command, commands.OpenStore):
            members = [self.agents[each.stream] for each in self.plan.hosts]
            assert not any(each.has_told_of_it for each in members), "an attempt began on a host with a lost GPU"
        if isinstance(command, Verdict):
            assert not (agent.live and agent.is_in_touch) or agent.freed_at, "a host was dismissed while its ranks ran"
            agent.gone_at = agent.gone_at or self.now
        elif not agent.is_in_touch:
            return
        elif self.now < agent.paused_until or agent.inbox:
            agent.inbox.append(command)
        else:
            self._carry_out(agent, command)

    def _carry_out(self, agent, command):
        match command:
            case commands.Stop() if agent.live and agent.unkillable_for:
                agent.freed_at = agent.freed_at or self.now + agent.unkillable_for
                agent.outbox.append(events.Unkillable("SIGKILL did not end python"))
            case commands.OpenStore():
                agent.outbox.append(events.StoreOpened("10.0.0.1", 4000))
            case commands.Start(place):
                agent.live, agent.calls, agent.stop_at = {place.first_rank, place.first_rank + 1}, 0, 0
                agent.held = False
                # What it says of an earlier attempt must not count for this one.
                if agent.has_begun and self.chance.random() < 0.3:
                    agent.outbox.append(Raised(place.first_rank, OLD_NEWS))
                    agent.outbox.append(Exited(place.first_rank, 1))
                agent.has_begun = True
                parts = {(place.first_rank + offset) % place.world_size for offset in range(4)}
                if self.calls_should_stop:
                    agent.snapshot = HeldSnapshot(SnapshotId(1, place.attempt, 5), place.world_size, tuple(parts))
                agent.outbox.extend([events.AttemptBegun(place.attempt), events.Started((1, 2))])
            case commands.Stop(number):
                for rank in sorted(agent.live):
                    agent.end(rank, self.chance.choice([0, -number]), signalled=True)
                if agent.snapshot:
                    agent.outbox.append(SnapshotsHeld((agent.snapshot,)))
                agent.outbox.append(events.Cleared())
            case WriteSnapshot(snapshot, parts):
                assert not agent.live and not agent.has_told_of_it
                assert snapshot == agent.snapshot.snapshot and set(parts) <= set(agent.snapshot.parts)
                agent.outbox.append(SnapshotWritten(snapshot, "out/step-00000005"))
            case commands.CheckHealth(ranks_have_ended):
                assert agent.has_gpus
                is_held = ranks_have_ended and agent.holds_memory_for
                if is_held:
                    agent.memory_freed_at, agent.holds_memory_for = self.now + agent.holds_memory_for, 0.0
                faults = (LOST_GPU,) if agent.has_lost_a_gpu else ()
                agent.outbox.append(HealthReport(faults, held_memory="GPU 0 still holds 1 GB" if is_held else ""))
            case commands.AskStacks():
                agent.outbox.extend(map(self._stack, sorted(agent.live)))
            case commands.HoldShouldStop():
                agent.held = True
                agent.outbox.append(events.ShouldStopHeld(agent.calls))
            case commands.StopAtCall(call):
                agent.stop_at, agent.held = agent.stop_at or call, False
            case commands.ForwardSignal():
                agent.outbox.append(events.SignalForwarded(tuple(self._any(sorted(agent.live)))))


def simulate(seed):
    """Runs a job through trouble, and then either to its end or until it is preempted."""
    chance = random.Random(seed)
    cluster = Cluster(random_plan(chance), chance)
    troubles = [cluster.fail, cluster.stall, cluster.lose, cluster.cut, cluster.join, cluster.signal_a_host]
    troubles += [cluster.signal_the_launcher, cluster.finish, cluster.pause, cluster.wedge]
    troubles += [cluster.lose_a_gpu, cluster.hold_memory]
    weights, rate = [chance.random() ** 3 for _ in troubles], chance.random() / 4
    for _ in range(60):
        cluster.step()
        if chance.random() < rate:
            chance.choices(troubles, weights)[0]()
        cluster.deliver(0.8)
        cluster.wait(chance.random() ** 2)
    if chance.random() < 0.3:
        cluster.tell(None, events.Interrupted(signal.SIGTERM))
        cluster.wait(SAVE_GRACE + 60)  # with no word from any host
        return cluster
    for _ in range(3 * int(SAVE_GRACE)):
        if cluster.machine.is_done:
            break
        cluster.finish()
        cluster.deliver(1)
        cluster.wait(1)
    return cluster
