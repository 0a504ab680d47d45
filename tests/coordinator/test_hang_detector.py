"""What is concluded from pulses and stacks, with no process and no clock."""

import json
import random
import sys
import types

import pytest

from muster.coordinator.state.hang_detector import HangDetector
from muster.diagnosis.hangs.hang_report import HangReport
from muster.diagnosis.hangs.stack_listing import stack_blocks
from muster.diagnosis.hangs.wait_graph import WaitGraph
from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.diagnosis.stragglers import StragglerDetector
from muster.job.model import Job, Program
from muster.protocol import codec, events
from muster.protocol.commands import AskStacks
from muster.protocol.events import Heartbeat, PlannedHost, RankStatus
from muster.protocol.stacks import Collective, Frame, ProcessGroup, Stack
from muster.protocol.verdict import Cause
from muster.rank.hook import flight_recorder

C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"


def at(source, line=40):
    return (Frame("/work/train.py", line, "step", source),)


def inside(call):
    return (*at(f"dist.{call}(x)", 91), Frame(C10D, 3000, call, "work.wait()"))


def group(number, name="all_reduce", *, unfinished=True, on_device=False, size="", called="0", ranks=(), stride=0):
    return ProcessGroup(called, ranks, (Collective(number, name, size, unfinished, on_device),) * (number > 0), stride)


def stack(rank, frames, *groups, **fields):
    blocked = bool(frames) and frames[-1].source == "work.wait()"
    return Stack(rank, frames, groups=groups, **({"alone": True, "blocked": blocked} | fields))


def waits(*stacks, size=None, finished=()):
    return WaitGraph({each.rank: each for each in stacks}, size or len(stacks) + len(finished), set(finished))


def lines(found):
    return HangReport(found, "/work", lambda ranks: ("node-a",)).lines()


class Driver:
    """One host, whose ranks answer every look with `stacks`."""

    def __init__(self, *stacks, **settings):
        self.stacks, self.now, self.said = stacks, 0, []
        self.ranks = RankOutcomes("/work", (PlannedHost("node-a", 0, len(stacks)),))
        self.watch = HangDetector(Job(Program("script", "train.py"), "/work", **settings), self.ranks, 0)

    def run(self, seconds, vitals):
        """Gives the kinds of conclusion, but for looks."""
        first = len(self.said)
        for _ in range(seconds):
            self.now += 1
            pulse = Heartbeat(tuple(vitals(rank) for rank in range(self.ranks.size)))
            found = self.watch.add(0, pulse, self.now) + self.watch.review(self.now)
            if any(isinstance(each, AskStacks) for each in found):
                found += [said for each in self.stacks for said in self.watch.add(0, each, self.now)]
            self.said += found
            if any(isinstance(each, Cause) for each in found):
                break
        return [type(each) for each in self.said[first:] if not isinstance(each, AskStacks | events.Notice)]


WAITER = stack(0, inside("all_reduce"), group(5))
SLEEPER = stack(1, at("time.sleep(1)"), group(4, unfinished=False))


def test_an_hour_of_waiting_is_one_warning():
    job = Driver(WAITER, SLEEPER)
    assert job.run(59, lambda rank: RankStatus(rank, 9, waiting=rank == 0)) == []
    assert job.run(3600, lambda rank: RankStatus(rank, 9, waiting=rank == 0, busy=rank == 1)) == [events.Stalled]
    stalled, *reminders = (each for each in job.said if not isinstance(each, AskStacks))
    assert len(reminders) == 11
    assert reminders[0].text.startswith("still no progress after 6m")
    assert stalled.lines == (
        "rank 0 waits in all_reduce #5 (train.py:91)",
        "rank 1 on node-a never entered it, and sleeps in train.py:40 in step",
    )
    assert job.run(5, lambda rank: RankStatus(rank, 10)) == [events.StallEnded]


def test_a_wait_for_a_data_loader_is_called_that():
    loader = Frame("/env/site-packages/torch/utils/data/dataloader.py", 1291, "_try_get_data")
    starved = SLEEPER._replace(frames=(*at("for batch in loader:"), loader))
    assert lines(waits(WAITER, starved))[1].endswith("and waits for a DataLoader worker in train.py:40 in step")


def test_a_rank_that_reports_progress_is_waited_for_beyond_the_timeout():
    job = Driver(WAITER, SLEEPER, WAITER._replace(rank=2), hang_timeout=20)
    assert job.run(600, lambda rank: RankStatus(rank, job.now if rank == 1 else 9, waiting=rank != 1)) == []
    assert not any(look.stalled for look in job.said)
    assert job.run(30, lambda rank: RankStatus(rank, 600 if rank == 1 else 9, waiting=rank != 1)) == [Cause]
    assert job.said[-1].ranks == (1,)


def test_time_for_which_everything_was_suspended_does_not_count():
    job = Driver(WAITER, SLEEPER, hang_timeout=20)
    job.run(5, lambda rank: RankStatus(rank, 9))
    job.now += 3600
    assert job.run(10, lambda rank: RankStatus(rank, 9)) == []
    assert job.run(10, lambda rank: RankStatus(rank, 9)) == [Cause]


def test_work_inside_torch_distributed_is_not_waiting():
    job = Driver(stack(0, inside("save"), busy=True), hang_timeout=20)
    assert job.run(100, lambda rank: RankStatus(rank, waiting=True, busy=True)) == []


def test_a_slow_collective_is_no_deadlock_and_is_seldom_looked_at():
    job = Driver(WAITER, WAITER._replace(rank=1))
    assert job.run(3600, lambda rank: RankStatus(rank, 9, waiting=True)) == [events.Stalled]
    assert sum(isinstance(each, AskStacks) for each in job.said) < 70


def crossed(frames, *, on_device=False, **fields):
    """Each of two ranks has entered a collective that the other has not."""
    return (
        stack(0, frames, group(1, on_device=on_device), group(0, called="1"), **fields),
        stack(1, inside("all_reduce"), group(0), group(1, called="1", on_device=on_device)),
    )


@pytest.mark.parametrize(
    ("stacks", "deadlocked"),
    [
        (crossed(inside("all_reduce")), True),
        (crossed(at("work.wait()")), True),
        (crossed(inside("all_reduce"), alone=False), False),
        (crossed(inside("all_reduce"), busy=True), False),
        (crossed(inside("all_reduce"), age=1.0), False),
        (crossed(inside("recv")), False),
        (crossed(at("os.wait()")), False),
        (crossed(inside("all_reduce"), may_time_out=True), False),
        (crossed((Frame("/env/torch/distributed/checkpoint/filesystem.py", 1, "write", "os.fsync(fd)"),)), False),
        (crossed(at("print(loss.item())"), on_device=True, busy=True), False),
        (crossed(inside("barrier"), on_device=True, busy=True), True),
        (crossed(at("model = compile(model)"), on_device=True, busy=True), False),
    ],
)
def test_only_a_rank_that_is_surely_blocked_is_part_of_a_deadlock(stacks, deadlocked):
    assert waits(*stacks).deadlocked() == deadlocked


def test_a_deadlock_on_gpus_must_outlast_a_long_kernel():
    job = Driver(*crossed(inside("all_reduce"), on_device=True, busy=True))
    job.run(30, lambda rank: RankStatus(rank, 9, waiting=True, busy=True))
    assert all(isinstance(each, AskStacks) for each in job.said)
    assert job.run(20, lambda rank: RankStatus(rank, 9, waiting=True, busy=True)) == []
    assert any(isinstance(each, events.Notice) and "cannot match" in each.text for each in job.said)


PAIR = {"called": "1", "ranks": (0, 2)}


@pytest.mark.parametrize(
    ("stacks", "abandoned"),
    [
        ([WAITER, WAITER._replace(rank=1)], [0, 1]),
        ([WAITER, SLEEPER], []),
        ([stack(rank, inside("gather"), group(5, "gather")) for rank in (0, 1)], []),
        ([stack(0, inside("all_reduce"), group(1, **PAIR)), SLEEPER], [0]),
        ([stack(0, inside("all_reduce"), group(1, **PAIR)), SLEEPER._replace(groups=())], []),
        ([stack(0, inside("all_reduce"), group(1, **PAIR), group(5)), SLEEPER], []),
        ([stack(0, at("evaluate()"), group(1, on_device=True, **PAIR)), SLEEPER], []),
        ([stack(0, (Frame("/lib/threading.py", 1, "run"), *inside("all_reduce")), group(1, **PAIR)), SLEEPER], []),
    ],
)
def test_who_is_abandoned_when_rank_2_has_finished(stacks, abandoned):
    assert waits(*stacks, finished=[2]).abandoned() == abandoned


class Simulation:
    """Ranks that start collectives in any groups, wait for them in any order, and pause in between."""

    def __init__(self, chance):
        self.size = size = chance.randint(2, 4)
        self.groups = [tuple(range(size))] + [tuple(sorted(chance.sample(range(size), 2))) for _ in range(2)]
        self.programs = [[] for _ in range(size)]
        self.started = {}  # by group and number, the ranks that have entered it
        self.done, self.positions = set(), [0] * size
        calls = [chance.randrange(3) for _ in range(5)]
        for rank, program in enumerate(self.programs):
            own = [each for each in calls if rank in self.groups[each]]
            if chance.random() < 0.4:
                chance.shuffle(own)
            for index, each in enumerate(own):
                key = each, own[: index + 1].count(each)
                program.append(("start", key))
                program += [("pause", None)] * chance.randrange(2)
                program += [("wait", key)] * (chance.random() < 0.7)

    def moves(self):
        ready = [key for key, ranks in self.started.items() if len(ranks) == len(self.groups[key[0]])]
        steps = ((rank, *self.programs[rank][self.positions[rank]]) for rank in self.live())
        free = [rank for rank, verb, key in steps if verb != "wait" or key in self.done]
        return [key for key in ready if key not in self.done] + free

    def live(self):
        return [rank for rank in range(self.size) if self.positions[rank] < len(self.programs[rank])]

    def make(self, move):
        if isinstance(move, tuple):
            self.done.add(move)
            return
        verb, key = self.programs[move][self.positions[move]]
        self.positions[move] += 1
        if verb == "start":
            self.started.setdefault(key, set()).add(move)

    def look(self):
        stacks = []
        for rank in self.live():
            verb, key = self.programs[rank][self.positions[rank]]
            entered = sorted(key for key, ranks in self.started.items() if rank in ranks)
            groups = [
                ProcessGroup(
                    str(index),
                    ranks,
                    tuple(Collective(n, "all_reduce", "", (g, n) not in self.done) for g, n in entered if g == index),
                )
                for index, ranks in enumerate(self.groups)
                if rank in ranks
            ]
            blocked = verb == "wait" and key not in self.done
            stacks.append(stack(rank, at("work.wait()" if blocked else "torch.save(model, path)"), *groups))
        return waits(*stacks, finished=set(range(self.size)).difference(self.live()))


def test_a_deadlock_is_declared_only_when_nothing_can_happen():
    found = 0
    for seed in range(400):
        chance = random.Random(seed)
        simulation = Simulation(chance)
        while moves := simulation.moves():
            assert not simulation.look().deadlocked(), seed
            simulation.make(chance.choice(moves))
        if len(simulation.live()) == simulation.size:
            assert simulation.look().deadlocked(), seed
            found += 1
    assert found > 15


def stragglers(chance, shares, seconds):
    """`shares` gives each rank's chance of being found waiting, in some second."""
    size = len(shares(0))
    arrivals, named = StragglerDetector(size, 0), []
    for now in range(1, seconds):
        for rank, share in enumerate(shares(now)):
            arrivals.add(RankStatus(rank, samples=4, waits=sum(chance.random() < share for _ in range(4))), moved=True)
        named += filter(None, [arrivals.review(now)])
    return named


@pytest.mark.parametrize("size", [2, 8, 64])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_an_even_load_names_no_straggler(size, share):
    for seed in range(128 // size):
        assert stragglers(random.Random(seed), lambda _: [share] * size, 600) == [], seed


def test_a_straggler_is_named_once_and_a_checkpoint_is_not():
    (slow,) = stragglers(random.Random(0), lambda _: [0.6, 0.6, 0.1, 0.6], 600)
    assert (slow.ranks, slow.cost) == ([2], pytest.approx(0.5, abs=0.2))
    assert stragglers(random.Random(0), lambda now: [0, 1, 1] if now % 60 < 5 else [0.2] * 3, 600) == []


@pytest.mark.parametrize(("ranks", "stride"), [((-5, 0, 1, 99), 0), ((-5, 10**30), 1)])
def test_ranks_that_the_job_does_not_have_are_never_named(ranks, stride):
    found = waits(stack(0, inside("all_reduce"), group(5, ranks=ranks, stride=stride)), SLEEPER, stack(7, ()), size=2)
    assert found.culprits() == [1]
    assert lines(found)[0] == "rank 0 waits in all_reduce #5 in the group of ranks 0, 1 (train.py:91)"


def test_impossible_counts_are_passed_over():
    job = Driver(WAITER, SLEEPER)
    assert job.run(30, lambda rank: RankStatus(rank, job.now, samples=4, waits=10**400 * rank)) == []


SHAPES = {
    "one group": lambda rank, size: group(5),
    "pairs": lambda rank, size: group(5, called=str(rank // 2), ranks=(rank & ~1, rank | 1)),
    "strided": lambda rank, size: group(5, called=str(rank % 4), ranks=(rank % 4, size - 4 + rank % 4), stride=4),
    "every size differs": lambda rank, size: group(5, size=f"{rank} x float", ranks=(0, size - 2), stride=1),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_of_a_look_grows_as_the_ranks_do(shape):
    def steps(size):
        groups = [SHAPES[shape](rank, size) for rank in range(size)]
        stacks = [
            stack(rank, inside("all_reduce"), each)
            if rank % 3
            else stack(rank, at("x", rank), each._replace(recent=()))
            for rank, each in enumerate(groups)
        ]
        ranks = RankOutcomes("/work", tuple(PlannedHost(f"h{rank}", rank, 1) for rank in range(size)))
        count = 0

        def trace(*_):
            nonlocal count
            count += 1
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            telling = HangReport(waits(*stacks), "/work", ranks.hosts_of)
            telling.hang("no progress", "--hang-timeout")
            stack_blocks(waits(*stacks), "/work", ranks.hosts_of)
        finally:
            sys.settrace(previous)
        return count

    assert steps(800) < 4.4 * steps(200)


def entry(number, name, *, retired=True, p2p=False, generation=0):
    return {
        "process_group": ["0", "default_pg"], "pg_id": generation, "collective_seq_id": number, "profiling_name": name,
        "is_p2p": p2p, "retired": retired, "input_sizes": [[2, 3]], "input_dtypes": ["BFloat16"], "time_created_ns": 0,
    }  # fmt: skip


def recorded(monkeypatch, rank, **recorders):
    """The groups that a rank reports, when torch's recorders hold these entries."""

    class World:
        def rank(self):
            return rank

        def size(self):
            return 2

    world = World()
    state = types.SimpleNamespace(
        default_pg=world, _default_pg=world, pg_names={world: "0"}, pg_group_ranks={world: {0: 0, 1: 1}}
    )
    dumps = {
        f"_dump_{name}_trace_json": lambda _, entries=entries: json.dumps({"entries": entries}).encode()
        for name, entries in recorders.items()
    }
    dumps |= {name.removesuffix("_json"): dump for name, dump in dumps.items()}
    monkeypatch.setitem(sys.modules, "torch.version", types.SimpleNamespace(__version__="2.13.0"))
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", types.SimpleNamespace(_world=state))
    monkeypatch.setitem(sys.modules, "torch._C._distributed_c10d", types.SimpleNamespace(**dumps))
    monkeypatch.setattr(flight_recorder, "_launched_as", [str(rank), "2"])
    return codec.build(tuple[ProcessGroup, ...], flight_recorder.groups())


def test_nccls_records_are_read_apart_from_gloos(monkeypatch):
    gloo = [entry(number, "gloo:barrier") for number in (1, 2, 3)]
    old = [entry(7, "nccl:broadcast")]
    nccl = [*old, entry(1, "nccl:all_reduce", generation=1), entry(1, "nccl:send 0->1", p2p=True, generation=1)]
    pending = entry(2, "nccl:all_reduce", retired=False, generation=1)
    found = waits(
        stack(0, at("loss.item()", 91), *recorded(monkeypatch, 0, fr=gloo, nccl=[*nccl, pending]), busy=True),
        stack(1, at("time.sleep(1)"), *recorded(monkeypatch, 1, fr=gloo, nccl=nccl)),
    )
    assert lines(found) == [
        "rank 0 waits in all_reduce #2 (train.py:91)",
        "rank 1 on node-a never entered it, and sleeps in train.py:40 in step",
    ]


def test_the_parts_of_a_coalesced_collective_are_no_mismatch(monkeypatch):
    nccl = [entry(1, name, retired=False) for name in ("nccl:broadcast", "nccl:reduce", "nccl:coalesced")]
    found = waits(*(stack(rank, at("loss.item()"), *recorded(monkeypatch, rank, nccl=nccl)) for rank in (0, 1)))
    assert (len(found.waiting), found.mismatched(), found.deadlocked()) == (2, [], False)


def test_ranks_without_a_process_group_get_no_warning_while_one_builds_an_extension():
    driver = Driver(stack(0, at("build()")), stack(1, at("build()")), hang_warn=10_000)
    doing = ["compiling", "other"]

    def status(rank):
        return RankStatus(rank, busy=True, trains_alone=True, activities={doing[rank]: 1})

    driver.run(300, status)
    assert not driver.said
    doing[0] = "other"
    driver.run(70, status)
    assert ["none joined a process group" in each.text for each in driver.said] == [True]
