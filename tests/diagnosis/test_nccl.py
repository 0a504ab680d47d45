"""Hangs on NCCL, from the flight recorder's entries to the verdict.

The entries and messages here are readings of torch's source: ProcessGroupNCCL.cpp, FlightRecorderDetail.hpp and
FlightRecorderHook.cpp. They have not met real NCCL.
"""

import json
import os
import pickle
import sys
from types import SimpleNamespace

import pytest

from muster.diagnosis.first_cause import Evidence
from muster.diagnosis.hangs.hang_report import HangReport
from muster.protocol import codec, events
from muster.protocol.events import Exited, PlannedHost, RankStatus
from muster.protocol.stacks import Frame, ProcessGroup, Stack
from muster.protocol.verdict import Cause
from muster.rank.hook import flight_recorder, recorder_dumps, waiting
from tests.coordinator.test_hang_detector import C10D, Driver, at, crossed, group, inside, lines, stack, waits

ITEM, SLEEP = at("total += loss.item()", 20), at("time.sleep(999)", 3)
SETTINGS = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


def entry(number, name="all_reduce", state="completed", *, p2p=0, called="0", retired=None):
    """One entry. `p2p` is its point-to-point sequence number."""
    return {
        "process_group": [called, ""], "pg_id": int(called), "collective_seq_id": number, "p2p_seq_id": p2p,
        "profiling_name": name, "is_p2p": name.startswith(("send", "recv")), "state": state,
        "retired": state == "completed" if retired is None else retired,
        "input_sizes": [[8]], "input_dtypes": ["Float"],
    }  # fmt: skip


def queued(number, name="all_reduce", **fields):
    return entry(number, name, "scheduled", **fields)


def batch(number, p2p, *parts, state="scheduled"):
    """A `batch_isend_irecv`, whose parts are never retired."""
    return [*(queued(number, part, p2p=p2p) for part in parts), entry(number, "coalesced", state, p2p=p2p)]


DONE = [entry(number) for number in range(1, 6)]


class Torch:
    """Stands in for one version of torch, in a job of four ranks."""

    def __init__(self, monkeypatch):
        self.patch, self.version, self.members = monkeypatch, "2.13.0", {"0": range(4)}
        for name in SETTINGS:
            monkeypatch.delenv(name, raising=False)

    def load(self, rank=0, entries=(), *, joined=True):
        minor = int(self.version.split(".")[1])
        backend = "nccl2" if minor >= 15 else "nccl"
        entries = [
            each | {"profiling_name": f"{backend}:{each['profiling_name']}", "time_created_ns": 10**18 + index}
            for index, each in enumerate(entries)
        ]

        class Group:
            _device_types = ("cuda",)

            def _get_backend(self, device):
                return SimpleNamespace(name=lambda: backend)

            def rank(self):
                return rank

            def size(self):
                return 4

        def dump_as(encode, owner):
            def dump(collectives=True, *_, backend="gloo"):
                return encode({"entries": entries * (collectives and owner in (backend, "nccl"))})

            dump.__doc__ = "(includeCollectives: bool" + ", backend: str = 'gloo'" * (minor >= 15)
            return dump

        dumps = {"_dump_nccl_trace": dump_as(pickle.dumps, "nccl" * (minor < 15))}
        if minor >= 5:
            dumps["_dump_nccl_trace_json"] = dump_as(json.dumps, "nccl" * (minor < 15))
        if minor >= 8:
            dumps["_dump_fr_trace"] = dump_as(pickle.dumps, "nccl2" * (minor >= 15))
            dumps["_dump_fr_trace_json"] = dump_as(json.dumps, "nccl2" * (minor >= 15))
        names = {Group(): name for name, ranks in self.members.items() if rank in ranks}
        default = next(iter(names)) if joined else None
        ranks = {each: dict.fromkeys(self.members[name]) for each, name in names.items()}
        world = SimpleNamespace(default_pg=default, _default_pg=default, pg_names=names, pg_group_ranks=ranks)
        c10d = SimpleNamespace(_world=world, _process_group_name=lambda ranks: "0")
        self.patch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
        self.patch.setitem(sys.modules, "torch._C._distributed_c10d", SimpleNamespace(**dumps))
        self.patch.setitem(sys.modules, "torch.version", SimpleNamespace(__version__=self.version))
        self.patch.setattr(flight_recorder, "_launched_as", [str(rank), "4"])
        return c10d

    def stack(self, rank, frames, entries, **fields):
        """What the hook reports of a rank whose recorder holds these entries."""
        self.load(rank, entries)
        groups = codec.build(tuple[ProcessGroup, ...], flight_recorder.groups())
        fields = waiting.describe_unrecorded([sys._getframe()]) | fields
        return stack(rank, frames, *groups, busy=frames != SLEEP, **fields)

    def one_asleep(self, done=DONE):
        """Ranks 0-2 wait in collective 6, and rank 3 sleeps."""
        return [*(self.stack(rank, ITEM, [*done, queued(6)]) for rank in range(3)), self.stack(3, SLEEP, done)]


@pytest.fixture
def torch(monkeypatch):
    return Torch(monkeypatch)


def cause_of(*stacks):
    return HangReport(waits(*stacks), "/work", lambda ranks: ("node-a",) * bool(ranks)).hang("stuck", "the timeout")


ONE_ASLEEP = [
    "ranks 0-2 wait in all_reduce #6 (train.py:20)",
    "rank 3 on node-a never entered it, and sleeps in train.py:3 in step",
]


@pytest.mark.parametrize("version", ["2.4.1", "2.5.1", "2.7.1+cu126", "2.9.0a0+git", "2.14.1", "2.16.0"])
def test_every_version_is_read(torch, version):
    torch.version = version
    stacks = torch.one_asleep()
    assert lines(waits(*stacks)) == ONE_ASLEEP
    assert not any(each.unread for each in stacks)


@pytest.mark.parametrize("version", ["2.13.0", "2.16.0"], ids=["nccl", "nccl2"])
def test_reading_the_entries_does_not_break_the_capture_of_a_cuda_graph(torch, monkeypatch, version):
    torch.version, modes = version, []
    torch.load()
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=lambda mode: modes.append(mode._obj.value))
    monkeypatch.setattr("ctypes.CDLL", lambda *_, **__: driver)
    recorder_dumps.entries()
    assert modes == [2]  # CU_STREAM_CAPTURE_MODE_RELAXED


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.3.1", {}, {}),
        ("2.4.1", {}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}),
        ("2.7.1", {"TORCH_FR_BUFFER_SIZE": "0"}, {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}),
        ("2.9.1", {}, {"TORCH_FR_BUFFER_SIZE": "2000"}),
        ("2.9.1", {"TORCH_FR_BUFFER_SIZE": "50"}, {"TORCH_FR_BUFFER_SIZE": "50"}),
        ("2.9.1", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {}),
        ("2.9.1", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, {}),
        ("2.13.0", {}, {}),
    ],
)
def test_the_recorder_is_turned_on_unless_the_script_has_chosen(torch, monkeypatch, version, given, expected):
    torch.version, written = version, {}
    c10d = torch.load(joined=False)
    recorder_dumps.turn_on_at_first_group()
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with monkeypatch.context() as inner:
        inner.setattr(os, "putenv", written.__setitem__)
        assert c10d._process_group_name([]) == "0"
    assert written == expected


@pytest.mark.parametrize(
    ("version", "setting", "reason"),
    [
        ("2.3.1", None, "torch 2.3 has none for nccl"),
        ("2.13.0", ("TORCH_FR_BUFFER_SIZE", "0"), "TORCH_FR_BUFFER_SIZE=0"),
        ("2.13.0", ("TORCH_NCCL_BLOCKING_WAIT", "1"), "TORCH_NCCL_BLOCKING_WAIT"),
    ],
)
def test_without_records_that_is_said_once_and_nobody_is_blamed(torch, monkeypatch, version, setting, reason):
    torch.version = version
    if setting:
        monkeypatch.setenv(*setting)
    never_retired = [] if "SIZE" in reason else [queued(number) for number in range(1, 6)]
    job = Driver(
        *(torch.stack(rank, SLEEP if rank == 3 else ITEM, never_retired) for rank in range(4)), hang_timeout=99
    )
    assert job.run(200, lambda rank: RankStatus(rank, 9)) == [events.Stalled, Cause]
    assert [reason in each.text for each in job.said if isinstance(each, events.Notice)] == [True]
    assert job.said[-1].ranks == ()
    assert job.said[-1].evidence[0] == "Muster cannot see which ranks wait for a collective on their GPU"


UNEVEN_ALL_GATHER = [*[queued(1, "_broadcast_oop")] * 4, entry(1, "ALLGATHER_coalesced"), *DONE[1:]]


def test_the_parts_of_an_old_coalesced_call_are_finished(torch):
    assert lines(waits(*torch.one_asleep(UNEVEN_ALL_GATHER))) == ONE_ASLEEP


@pytest.mark.parametrize(
    "entries",
    [
        UNEVEN_ALL_GATHER,
        [*DONE, *batch(5, 1, "send 0->1", "recv 0<-1", state="completed")],
        [*DONE, entry(6, retired=False)],
        [queued(0, "send 0->1", p2p=1), *DONE],
    ],
    ids=["coalesced", "batch", "the watchdog is late", "captured in a graph"],
)
def test_a_rank_that_evaluates_alone_waits_for_nothing(torch, entries):
    assert waits(torch.stack(0, ITEM, entries), finished=[1, 2, 3]).waiting == {}


@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("is_batched", [True, False])
def test_a_pipeline_is_followed_to_the_stage_that_sleeps(torch, earlier, is_batched):
    def stage(rank):
        old = batch(5, 1, f"send {rank}->{(rank + 1) % 4}", state="completed") * earlier
        name = f"recv {rank}<-{rank + 1}"
        new = batch(5, 2, name) if is_batched else [queued(5, name, p2p=2)]
        return torch.stack(3, SLEEP, DONE + old) if rank == 3 else torch.stack(rank, ITEM, DONE + old + new)

    cause = cause_of(*map(stage, range(4)))
    assert (cause.kind, cause.ranks) == ("hang", (3,))
    assert "rank 2 on node-a waits in recv from rank 3 (train.py:20)" in cause.evidence


def test_a_peer_is_numbered_within_its_group(torch):
    torch.members["1"] = (3, 1)
    receiver = torch.stack(1, ITEM, [queued(0, "recv 1<-0", p2p=1, called="1")])
    assert waits(receiver, size=4).culprits() == [3]


def test_where_batches_take_numbers_the_numbers_are_not_compared(torch):
    torch.version = "2.4.1"

    def stage(rank):
        count = 2 if rank in (1, 2) else 1
        batches = [each for number in range(count) for each in batch(6 + number, 0, "send 0->1", state="completed")]
        return torch.stack(rank, ITEM, [*DONE, *batches, queued(6 + count)])

    cause = cause_of(*map(stage, range(4)))
    assert (cause.kind, cause.ranks) == ("hang", ())


@pytest.mark.parametrize("first", ["scheduled", "completed"], ids=["all are in it", "one got out"])
def test_when_all_have_entered_no_rank_is_blamed(torch, first):
    stacks = [
        torch.stack(rank, ITEM, [*DONE, entry(6, state="scheduled" if rank else first), queued(7)]) for rank in range(4)
    ]
    cause = cause_of(*stacks)
    assert cause.headline == "stuck: every rank has entered all_reduce #6, so suspect a GPU or the network"
    assert (cause.kind, cause.ranks, cause.hosts) == ("hang", (), ())


def test_a_send_that_has_its_recv_blames_no_rank(torch):
    names = ["send 0->1", "recv 1<-0", "send 2->3", "recv 3<-2"]
    cause = cause_of(*(torch.stack(rank, ITEM, [queued(0, name, p2p=1)]) for rank, name in enumerate(names)))
    assert (cause.ranks, cause.headline) == ((), "stuck: every send has its recv, so suspect a GPU or the network")


def test_with_timing_the_gpu_that_never_began_is_named(torch):
    stacks = [torch.stack(rank, ITEM, [entry(1, state="scheduled" if rank == 2 else "started")]) for rank in range(4)]
    cause = cause_of(*stacks)
    assert cause.ranks == (2,)
    assert "the GPU of rank 2 on node-a has not begun it" in cause.headline


def test_groups_that_are_queued_in_different_orders_are_no_fault_of_the_hardware(torch):
    torch.members["1"] = range(4)
    calls = [queued(1), queued(1, called="1")]
    cause = cause_of(*(torch.stack(rank, ITEM, calls[:: -1 if rank == 2 else 1]) for rank in range(4)))
    assert (cause.kind, cause.ranks) == ("mismatch", (2,))


def test_a_waiter_that_holds_the_gil_is_not_blamed_with_the_absent_rank(torch):
    stacks = torch.one_asleep()
    assert waits(Stack(0, ITEM, silent=True, state="R"), *stacks[1:]).culprits() == [3]
    assert waits(Stack(0, ITEM, silent=True, state="T"), *stacks[1:]).culprits() == [0, 3]


VERIFY = (
    *at("DDP(model)"),
    Frame(C10D.replace("distributed_c10d", "utils"), 286, "_verify_param_shape_across_processes"),
)


@pytest.mark.parametrize("frames", [inside("init_process_group"), VERIFY], ids=["eager", "lazy"])
def test_a_spin_in_the_start_up_is_a_wait(frames):
    spinning = [stack(rank, frames, busy=True, blocked=frames == VERIFY, on_device=True) for rank in range(4)]
    assert cause_of(*spinning[:3], stack(3, SLEEP)).ranks == (3,)
    cause = cause_of(*spinning)
    assert cause.ranks == ()
    assert "NCCL_SOCKET_IFNAME" in cause.hint


DEADLOCKS = {
    "mismatch": crossed(inside("barrier"), on_device=True, busy=True),
    "early-exit": [stack(0, inside("barrier"), group(1, "barrier", on_device=True)), Stack(1, ())],
    "early-exit, in the start-up": [stack(0, inside("init_process_group"), joining=True, on_device=True), Stack(1, ())],
}


@pytest.mark.parametrize("case", DEADLOCKS)
@pytest.mark.parametrize("timeout", [None, 300])
def test_a_deadlock_on_gpus_is_a_warning_until_the_hang_timeout(case, timeout):
    job, kind = Driver(*DEADLOCKS[case], hang_timeout=timeout), case.partition(",")[0]
    if kind == "early-exit":
        job.ranks.add_finished(1)
        job.watch.add(0, Exited(1, 0), 0)
    said = job.run(3600, lambda rank: RankStatus(rank, 9, waiting=True))
    (warning,) = (each.text for each in job.said if isinstance(each, events.Notice) and "deadlocked" in each.text)
    assert ("--hang-timeout, after 5m" if timeout else "pass --hang-timeout SECONDS") in warning
    assert said == [events.Stalled, *[Cause] * bool(timeout)]
    if timeout:
        assert (job.said[-1].kind, job.now >= timeout) == (kind, True)


ABORT = """terminate called after throwing an instance of 'c10::DistBackendError'
  what():  {}
Fatal Python error: Aborted

Thread 0x00007f (most recent call first):
  File "/work/train.py", line 20 in step
"""
WATCHDOG = ABORT.format(
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=6, OpType=ALLREDUCE) ran for 600010 ms"
)
HOSTS = (PlannedHost("node-a", 0, 2), PlannedHost("node-b", 2, 2))


def after_aborts(tails, stacks=(), earlier=()):
    """The cause, when some ranks abort with these last words and the others send their stacks."""
    evidence = Evidence("/work", HOSTS)
    evidence.ranks.stalled_stacks = {each.rank: each for each in earlier}
    for rank, tail in tails.items():
        evidence.add(rank // 2, Exited(rank, -6, tail=tail), 0)
    for each in stacks:
        evidence.add(each.rank // 2, each, 0)
    return evidence.outcome().cause


@pytest.mark.parametrize("aborted", [1, 3, 4])
def test_the_watchdog_aborts_victims_and_the_absent_rank_is_named(torch, aborted):
    stacks = torch.one_asleep()
    job = Driver(*stacks)
    assert job.run(100, lambda rank: RankStatus(rank, 9, waiting=rank < 3)) == [events.Stalled]
    cause = after_aborts(dict.fromkeys(range(aborted), WATCHDOG), stacks, job.ranks.stalled_stacks.values())
    assert cause.headline == (
        "torch's timeout ran out: rank 3 on node-b never entered all_reduce #6, and sleeps in train.py:3 in step"
    )
    assert (cause.kind, cause.ranks) == ("hang", (3,))
    assert "Watchdog caught" in cause.evidence[-1]
    job.run(1, lambda rank: RankStatus(rank, 10))
    assert job.ranks.stalled_stacks == {}


@pytest.mark.parametrize("aborted", [1, 3])
def test_with_no_earlier_stacks_a_rank_that_timed_out_is_still_not_blamed(torch, aborted):
    cause = after_aborts(dict.fromkeys(range(aborted), WATCHDOG), torch.one_asleep())
    assert (cause.ranks, cause.where) == ((3,), "train.py:3")


@pytest.mark.parametrize(("aborted", "was_seen"), [(1, True), (1, False), (4, True), (4, False)])
def test_a_timeout_that_every_rank_shares_blames_none(torch, aborted, was_seen):
    stacks = [torch.stack(rank, ITEM, [*DONE, queued(6)]) for rank in range(4)]
    cause = after_aborts(dict.fromkeys(range(aborted), WATCHDOG), stacks, stacks * was_seen)
    assert (cause.kind, cause.ranks) == ("hang", ())
    assert ("suspect a GPU or the network" in cause.headline) == was_seen


TAKEN_DOWN = "To avoid data inconsistency, we are taking the entire process down.\n" + ABORT
RETRIES = TAKEN_DOWN.format(
    "NCCL error: remote process exited or there was a network error\nLast error:\nNET/IB: Got completion from peer "
    "10.0.0.7<4000> with status=IBV_WC_RETRY_EXC_ERR(12) opcode=IBV_WC_SEND(0) vendor_err=129 hca mlx5_3"
)


def test_a_failed_adapter_is_the_cause_and_its_victims_are_not():
    said = "NET/IB : mlx5_3:1 async fatal event: local catastrophic error"
    cause = after_aborts({0: RETRIES, 2: TAKEN_DOWN.format(f"NCCL error: unhandled system error\nLast error:\n{said}")})
    assert (cause.kind, cause.host_fault, cause.ranks, cause.hosts) == ("hardware", True, (2,), ("node-b",))
    assert cause.summary == said


def test_a_failed_link_is_quoted():
    assert "Rank 0 got error IBV_WC_RETRY_EXC_ERR on its link to 10.0.0.7, through mlx5_3." in (
        after_aborts({0: RETRIES}).evidence
    )


def test_a_rank_that_compiles_is_waited_for_beyond_the_timeout(torch):
    job = Driver(*torch.one_asleep(), hang_timeout=20)
    assert job.run(600, lambda rank: RankStatus(rank, 9, waiting=rank < 3, working=rank == 3)) == []
    assert job.run(30, lambda rank: RankStatus(rank, 9, waiting=rank < 3)) == [Cause]
