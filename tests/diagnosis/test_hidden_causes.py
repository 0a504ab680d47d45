"""Causes that the first error does not show: an exception in flight, a race on a file, a rendezvous, a skipped call."""

import re

import pytest

from muster.diagnosis import failures, file_races, known_errors
from muster.diagnosis.hangs.hang_report import HangReport
from muster.diagnosis.hangs.wait_graph import WaitGraph
from muster.protocol.stacks import BuildLock, Error, Frame, HandledException, InputFile, PendingRendezvous, Stack
from tests.support import steps
from tests.support.gloo_scripts import JOINED, TORCH, write

HERE = (Frame("/work/train.py", 12, "<module>"),)
JOINING = (*HERE, Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 1, "init_process_group"))


def hang(*stacks, hosts=1):
    def hosts_of(ranks):
        return tuple(dict.fromkeys(f"h{rank % hosts}" for rank in ranks))

    waits = WaitGraph({each.rank: each for each in stacks}, len(stacks), set())
    return HangReport(waits, "/work", hosts_of).hang("no progress", "--hang-timeout")


@pytest.mark.parametrize(
    ("asked", "hosts", "ranks", "said"),
    [
        ([{"port": "7", "is_unserved": True}] * 2, 1, (0, 1), "port 7, which nobody serves: the TCPStore is on port 5"),
        ([{}, {"port": "7"}], 1, (1,), "different ports"),
        ([{}, {"rank": 0}], 1, (1,), "both claim to be rank 0"),
        ([{}, {"size": 3}], 1, (1,), "disagree on the world size"),
        ([{"size": 8}] * 2, 1, (0, 1), "a world size of 8, and the job has 2 ranks"),
        ([{"address": "localhost"}] * 2, 2, (0, 1), "a different machine on each of the 2 hosts"),
    ],
)
def test_a_rendezvous_that_can_never_finish_is_explained(asked, hosts, ranks, said):
    meetings = [PendingRendezvous("a", "5", rank, 2, "5")._replace(**fields) for rank, fields in enumerate(asked)]
    cause = hang(*(Stack(rank, JOINING, rendezvous=each) for rank, each in enumerate(meetings)), hosts=hosts)
    assert (cause.ranks, said in cause.summary, "raise" in cause.hint) == (ranks, True, False), cause


def test_only_where_waiting_could_help_is_a_longer_timeout_advised():
    waiter = Stack(0, JOINING, rendezvous=PendingRendezvous("a", "5", 0, 2, "5"))
    assert hang(waiter, Stack(1, HERE)).hint == "if it is only slow, raise --hang-timeout"
    assert hang(waiter, Stack(1, HERE, state="T")).hint is None


def test_a_build_lock_is_stale_only_if_no_rank_is_building():
    extension = Frame("/env/site-packages/torch/utils/cpp_extension.py", 1, "_jit_compile")
    baton = Frame("/env/site-packages/torch/utils/file_baton.py", 51, "wait")
    waiter = Stack(0, (*HERE, extension, baton), lock=BuildLock("/cache/lock", 7200))
    cause = hang(waiter, waiter._replace(rank=1))
    assert cause.hint.endswith("delete /cache/lock")
    assert "inside torch/utils/file_baton.py:51 in wait" in cause.summary
    assert "delete" not in hang(waiter, Stack(1, (*HERE, extension))).hint


def test_an_except_block_that_every_rank_trains_in_is_not_blamed():
    caught = HandledException(Error("FileNotFoundError", "no checkpoint", HERE), is_caught=True)
    stacks = Stack(0, JOINING, handling=caught), Stack(1, HERE, handling=caught)
    assert hang(*stacks).kind == "hang"
    assert hang(stacks[0]._replace(handling=None), stacks[1]).kind == "exception"


def test_an_except_block_that_builds_what_was_missing_is_not_taken_for_clean_up():
    builder = Stack(1, HERE, handling=HandledException(Error("FileNotFoundError", "no cache", HERE), is_caught=True))
    assert hang(Stack(0, JOINING), builder._replace(busy=True)).kind == "hang"
    assert "only slow" in hang(Stack(0, JOINING), builder).hint


def test_a_successful_exit_is_no_exception_in_flight(ws):
    steps.script(ws, "try:\n    sys.exit(0)\nfinally:\n    idle()\n")
    ws.muster("run", "--hang-timeout", "0.5", "train.py", code=1)
    assert ws.why()["cause"]["kind"] == "hang"


@pytest.mark.parametrize(
    ("written", "is_race"),
    [("/out_log.txt", False), ("/out_v2", False), ("/out/events.out.tfevents.1", False), ("/out/model.pt", True)],
)
def test_a_file_with_a_similar_name_is_no_proof_of_a_race(written, is_race):
    error = Error("KeyError", "lr", HERE, files=(InputFile("/out"),))
    cause = failures.explain(failures.Failure(error, None), "/work")
    assert bool(file_races.explain(cause, error, {0: Stack(0, HERE, writing=(written,))}, "/work").hint) == is_race


@pytest.mark.parametrize("row", [row for row in known_errors.SIGNATURES if row.setting], ids=lambda row: row.setting)
def test_what_is_set_already_is_not_advised(row):
    failure = failures.Failure(Error("RuntimeError", row.fragments[0], HERE), None)
    assert failures.explain(failure, "/work").hint == row.hint
    assert failures.explain(failure, "/work", {row.setting}).hint == row.hint_if_set != row.hint


def test_a_variable_that_the_script_sets_counts_as_set(ws):
    ws.write("train.py", "import os\nos.environ['NCCL_DEBUG'] = 'INFO'\nraise RuntimeError('unhandled system error')\n")
    ws.muster("run", "train.py", code=1)
    assert "--env" not in ws.why()["cause"]["hint"]


@pytest.mark.parametrize("clean_up", ["finally", "except KeyError"])
def test_a_rank_that_is_stuck_in_clean_up_is_reported_with_its_exception(ws, clean_up):
    body = f"""
        try:
            RANK and {{}}["label"]
            idle()
        {clean_up}:
            idle()
    """
    steps.script(ws, body)
    result = ws.muster("run", "-n", "2", "--hang-timeout", "1", "train.py", code=1)
    cause = ws.why()["cause"]
    assert (cause["kind"], cause["ranks"], cause["summary"]) == ("exception", [1], "KeyError: 'label'"), result.stderr
    assert (cause["where"], "stuck in clean-up" in result.stderr) == ("train.py:4", True)


@pytest.mark.parametrize(("written", "read"), [("state.json", "state.json"), ("state.json.tmp", "state.json")])
def test_a_rank_that_fails_on_a_file_that_another_is_writing_is_told_so(ws, written, read):
    body = f"""
        import json
        if RANK == 0:
            with open("{written}", "w") as file:
                ready()
                idle()
        wait("ready0")
        json.load(open("{read}"))
    """
    steps.script(ws, body)
    result = ws.muster("run", "-n", "2", "train.py", code=1)
    assert f"Rank 0 was still writing {written}" in result.stderr
    assert re.search(r"Rank 0 was stopped at steps.py:\d+", result.stderr)
    assert "barrier" in ws.why()["cause"]["hint"]


@pytest.mark.integration
def test_ranks_that_drift_apart_are_told_where_they_parted(ws):
    body = """
        def mean(value):
            dist.all_reduce(value)
        for step in range(6):
            mean(x)  # gradients
            if (rank, step) != (1, 2):
                mean(x)  # loss
        dist.barrier()
    """
    at = write(ws, JOINED, body)
    result = ws.muster("run", "-n", "3", "train.py", code=1)
    sides = f"rank 1 called all_reduce at {at('# gradients')}, and ranks 0, 2 called all_reduce at {at('# loss')}"
    assert f"the ranks diverged at collective #6: {sides}" in result.stderr
    assert f"rank 1 made 5 calls of all_reduce at {at('# loss')}, and ranks 0, 2 made 6" in result.stderr


@pytest.mark.slow
def test_a_scripts_own_port_is_explained_when_torchs_timeout_runs_out(ws):
    write(
        ws,
        TORCH,
        "os.environ['MASTER_PORT'] = '9'\ndist.init_process_group('gloo', timeout=datetime.timedelta(seconds=1))\n",
    )
    result = ws.muster("torchrun", "--nproc-per-node", "2", "train.py", code=1)
    assert "port 9, which nobody serves" in ws.why()["cause"]["summary"], result.stderr
    assert "--master-port 9" in ws.why()["cause"]["hint"]


@pytest.mark.integration
def test_ranks_that_train_and_never_form_a_group_get_a_warning(ws):
    body = """
        if sys.argv[1:]:
            dist.init_process_group("gloo")
            dist.destroy_process_group()
        torch.optim.SGD([x.requires_grad_()], lr=1).step()
    """
    write(ws, TORCH, body)
    assert "none joined a process group" in ws.muster("run", "-n", "2", "train.py").stderr
    assert len(ws.why()["warnings"]) == 1
    assert "warning" not in ws.muster("run", "-n", "2", "train.py", "--join").stderr
