"""The coordinator's decisions, with no process and no clock."""

import random
import signal

import pytest

from muster.coordinator.state.actions import Record, Send
from muster.coordinator.state.machine import CAUSE_WAIT, StateMachine
from muster.coordinator.state.restarts import NO_HISTORY, RunHistory
from muster.job.model import SAVE_GRACE, Job, Program
from muster.job.plan import Host, Plan, Rendezvous
from muster.protocol import commands, events
from muster.protocol.events import Exited, Raised
from muster.protocol.stacks import Collective, ProcessGroup, Stack
from muster.protocol.verdict import Cause, FailedAttempt, Verdict
from tests.support.simulation import BUG, LOST_PEER, Cluster, random_plan, simulate


class Driver:
    """Two ranks on each host, started."""

    def __init__(self, hosts=2, past=NO_HISTORY, **settings):
        names = tuple(Host(f"h{index}") for index in range(hosts))
        plan = Plan(Job(Program("script", "train.py"), "/work", **settings), names)
        self.machine, self.now, self.actions = StateMachine(plan, "run", 0, past), 0, []
        for index in range(hosts):
            self.tell(index, events.Arrived(f"h{index}", 2))
            self.tell(index, events.Checked())
        self.tell(0, events.StoreOpened("127.0.0.1", 4000))

    def tell(self, host, event):
        actions = self.machine.handle(host, event, self.now)
        self.actions += actions
        return actions

    def rank(self, event):
        return self.tell(event.rank // 2, event)

    def wait(self, seconds):
        self.now += seconds
        self.actions += self.machine.tick(self.now)

    def sent(self, kind):
        return [action for action in self.actions if isinstance(action, Send) and isinstance(action.message, kind)]

    def recorded(self, kind):
        return [
            action.event for action in self.actions if isinstance(action, Record) and isinstance(action.event, kind)
        ]

    def clear(self, hosts=2):
        for host in range(hosts):
            self.tell(host, events.Cleared())
        return self.recorded(Verdict)


def test_a_kill_stops_every_host_at_once():
    job = Driver()
    stop = commands.Stop(signal.SIGTERM, 5)
    assert job.rank(Exited(3, -9)) == [Send(0, stop), Send(1, stop)]
    (verdict,) = job.clear()
    assert (verdict.exit_code, verdict.cause.ranks, verdict.cause.hosts) == (137, (3,), ("h1",))


def test_a_cause_that_is_heard_after_its_symptoms_is_still_the_cause():
    job = Driver()
    job.rank(Raised(0, LOST_PEER))
    job.rank(Exited(0, 1))
    job.wait(CAUSE_WAIT / 2)
    assert not job.sent(commands.Stop)
    job.rank(Raised(3, BUG))
    job.wait(0.5)
    assert job.sent(commands.Stop)
    (verdict,) = job.clear()
    assert (verdict.cause.ranks, verdict.cause.where) == ((3,), "train.py:88")


def test_the_odd_size_is_found_though_a_lost_connection_is_heard_first():
    job = Driver()
    job.rank(Raised(0, LOST_PEER._replace(frames=BUG.frames, size="4 x float")))
    crash = "op.preamble.length <= op.nbytes\nFatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n"
    job.rank(Exited(1, -signal.SIGABRT, tail=crash + '  File "/work/train.py", line 88 in step\n'))
    assert len(job.sent(commands.AskStacks)) == 2
    for rank, size in [(2, "4 x double"), (3, "4 x float")]:
        call = Collective(1, "all_reduce", size, unfinished=True, on_device=True)
        job.rank(Stack(rank, BUG.frames, groups=(ProcessGroup("0", (), (call,)),)))
    job.wait(1)
    (verdict,) = job.clear()
    assert (verdict.cause.kind, verdict.cause.ranks) == ("mismatch", (2,))


def test_an_abort_by_gloo_is_called_a_mismatch_though_no_size_is_known():
    job = Driver(hosts=1)
    crash = "op.preamble.length <= op.nbytes\nFatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n"
    job.rank(Exited(1, -signal.SIGABRT, tail=crash + '  File "/work/train.py", line 16 in <module>\n'))
    job.wait(1)
    (verdict,) = job.clear(1)
    assert verdict.cause.headline == "rank 1 on h0 crashed with SIGABRT, as the ranks' collectives did not match"
    assert "Rank 1 was at train.py:16, with a tensor too small for what another rank sent." in verdict.cause.evidence


def test_symptoms_alone_blame_no_rank_for_an_exception():
    job = Driver()
    job.rank(Raised(0, LOST_PEER))
    job.wait(CAUSE_WAIT)
    (verdict,) = job.clear()
    assert (verdict.status, verdict.cause.kind, verdict.cause.ranks) == ("failed", "unknown", (1, 2, 3))


def test_a_host_that_never_answers_the_stop_explains_the_symptoms():
    job = Driver()
    job.rank(Raised(0, LOST_PEER))
    job.wait(CAUSE_WAIT)
    job.tell(0, events.Cleared())
    job.wait(60)
    (verdict,) = job.recorded(Verdict)
    assert (verdict.cause.kind, verdict.cause.hosts) == ("host-lost", ("h1",))


def test_a_schedulers_signal_is_the_cause_though_a_rank_died_of_it_first():
    job = Driver()
    job.rank(Exited(2, -signal.SIGTERM))
    job.tell(None, events.Interrupted(signal.SIGTERM))
    (verdict,) = job.clear()
    assert (verdict.status, verdict.exit_code) == ("stopped", 143)


@pytest.mark.parametrize(("reached", "named"), [([1], ("h1",)), ([1, 0], ()), ([1, None], ()), ([None], ())])
def test_a_signal_that_reached_one_host_alone_names_it(reached, named):
    job = Driver()
    for host in reached:
        job.tell(host, events.Interrupted(signal.SIGTERM))
    for host in range(2):
        job.tell(host, events.ShouldStopHeld(0))
    (verdict,) = job.clear()
    assert (verdict.cause.hosts, verdict.cause.headline) == (
        named,
        " ".join([*named, "received SIGTERM"]),
    )


def test_only_a_later_ctrl_c_cuts_the_grace_short():
    job = Driver()
    for number, pause in [(signal.SIGINT, 0.01), (signal.SIGINT, 1), (signal.SIGTERM, 1)]:
        job.tell(None, events.Interrupted(number))
        job.wait(pause)
    assert {send.message for send in job.sent(commands.Stop)} == {commands.Stop(signal.SIGINT, 30)}
    job.tell(None, events.Interrupted(signal.SIGINT))
    assert job.sent(commands.Stop)[-1].message == commands.Stop(signal.SIGKILL, 0)


@pytest.mark.parametrize(("told", "limit"), [(True, SAVE_GRACE), (False, 30)])
def test_a_save_may_take_long_but_a_stuck_job_may_not(told, limit):
    job = Driver(hosts=1)
    job.tell(None, events.Interrupted(signal.SIGTERM))
    assert job.tell(0, events.ShouldStopHeld(7))[-1] == Send(0, commands.StopAtCall(8))
    while not job.sent(commands.Stop) and job.now < 3600:
        job.tell(0, events.Heartbeat((events.RankStatus(0, told=told), events.RankStatus(1))))
        job.wait(1)
    assert job.now == limit


@pytest.mark.parametrize(
    "trouble",
    [
        (1, events.HostLost("gone")),
        (1, Raised(2, BUG)),
        (1, Exited(2, -9)),
        (0, events.InternalError("its keeper was killed")),
    ],
)
def test_no_trouble_ends_a_save_on_request_before_its_grace(trouble):
    job = Driver(hang_timeout=5)
    job.tell(None, events.Interrupted(signal.SIGTERM))
    for host in range(2):
        job.tell(host, events.ShouldStopHeld(7))
    job.tell(*trouble)
    while not job.sent(commands.Stop) and job.now < 3600:
        for host in range(2 - isinstance(trouble[1], events.HostLost)):
            job.tell(host, events.Heartbeat((events.RankStatus(2 * host, told=True),)))
        job.wait(1)
    assert job.now == SAVE_GRACE


def test_the_call_to_stop_at_is_not_chosen_without_a_slow_host():
    job = Driver()
    job.tell(None, events.Interrupted(signal.SIGTERM))
    job.tell(0, events.ShouldStopHeld(7))
    for _ in range(15):
        job.wait(1)
    assert not job.sent(commands.StopAtCall)
    assert "waiting for h1 to answer" in job.recorded(events.Notice)[-1].text
    job.tell(1, events.ShouldStopHeld(9))
    assert [send.message.call for send in job.sent(commands.StopAtCall)] == [10, 10]


def test_ranks_that_stopped_for_a_new_host_have_not_succeeded_though_a_signal_follows():
    plan = Plan(Job(Program("script", "train.py"), "/work"), rendezvous=Rendezvous(1, 3, 29400, None))
    cluster = Cluster(plan, random.Random(0))
    for agent in cluster.agents.values():
        agent.paused_until = 0
    for _ in range(3):
        cluster.deliver(1)
    for host in (0, 1):
        cluster.agents[host].calls = 7
    cluster.join()
    for _ in range(3):
        cluster.deliver(1)
    for host in (0, 1):
        cluster.agents[host].paused_until = 5  # so that it does not answer the command to stop at once
    for rank in range(4):
        cluster.tell(rank // 2, Exited(rank, 0, told=True))
    cluster.tell(None, events.Interrupted(signal.SIGTERM))
    for host in (0, 1):
        cluster.tell(host, events.Cleared())
    (verdict,) = cluster.said(Verdict)
    assert (verdict.status, verdict.exit_code) == ("stopped", 143)
    assert [each.cause.summary for each in verdict.earlier] == ["it was ended to take in another host"]


def test_a_host_cannot_speak_for_anothers_ranks():
    job = Driver()
    for rank in (0, 1, 2, 3, 99, -1):
        job.tell(1, Exited(rank, 0))
    assert not job.sent(commands.Stop)


def test_losing_a_host_whose_ranks_have_finished_harms_nothing():
    job = Driver()
    job.rank(Exited(2, 0))
    job.rank(Exited(3, 0))
    job.tell(1, events.HostLost("gone"))
    job.rank(Exited(0, 0))
    job.rank(Exited(1, 0))
    assert [verdict.status for verdict in job.clear(1)] == ["succeeded"]


def test_a_reopened_run_goes_on_numbering_its_attempts():
    job = Driver(past=RunHistory(2), max_restarts=1)
    job.rank(Exited(0, -9))
    assert not job.clear()
    job.tell(0, events.StoreOpened("127.0.0.1", 4001))
    places = [send.message.placement for send in job.sent(commands.Start) if send.host == 1]
    assert [(place.attempt, place.restarts, place.port) for place in places] == [(3, 0, 4000), (4, 1, 4001)]


def test_a_reopened_run_is_charged_for_its_wait_until_it_is_as_far_again():
    requeue = FailedAttempt(1, Cause("preempted", "time limit", "time limit"), 600, step=40)
    job = Driver(hosts=1, past=RunHistory(1, 900, (requeue,), idle=300))
    for step in (39, 40, 41):
        job.wait(1)
        job.tell(0, events.Heartbeat(tuple(events.RankStatus(rank, step, step=step) for rank in (0, 1))))
    job.rank(Exited(0, 0))
    job.rank(Exited(1, 0))
    (verdict,) = job.clear()
    assert (verdict.seconds, verdict.earlier) == (903, (requeue._replace(cost=302),))


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_events_ends_in_one_true_verdict(seed):
    generator = random.Random(seed)
    outcomes = set()
    for _ in range(300):
        job = Driver(hosts=3, max_restarts=generator.randrange(2))
        finished, trouble = set(), generator.random() ** 3
        for _ in range(40):
            rank, starts = generator.randrange(6), len(job.sent(commands.Start))
            if generator.random() > trouble:
                job.rank(Exited(rank, 0))
                finished.add(rank)
            else:
                host, event = generator.choice(
                    [
                        (
                            rank // 2,
                            Raised(rank, generator.choice([BUG, LOST_PEER]), signalled=generator.random() < 0.2),
                        ),
                        (rank // 2, Exited(rank, generator.choice([1, 3, -9, -11, -15]))),
                        (rank // 2, Stack(rank, (), joining=True)),
                        (rank // 2, events.Cleared()),
                        (rank // 2, events.HostLost("gone")),
                        (0, events.StoreOpened("127.0.0.1", 4000)),
                        (None, events.Interrupted(signal.SIGTERM)),
                    ]
                )
                job.tell(host, event)
            if len(job.sent(commands.Start)) > starts:
                finished.clear()
            job.wait(generator.random() ** 4 * 4)
            assert job.machine.is_done or job.machine.deadline is not None
        job.tell(None, events.Interrupted(signal.SIGTERM))
        for _ in range(3):
            job.wait(3600)

        (verdict,) = job.recorded(Verdict)
        assert (verdict.exit_code == 0) == (verdict.status == "succeeded") == (verdict.cause is None)
        assert verdict.status != "succeeded" or len(finished) == 6
        assert verdict.attempts <= 2
        outcomes.add(verdict.cause and verdict.cause.kind)
    assert {None, "exception", "signal", "exit", "host-lost", "preempted"} <= outcomes


REGROUPINGS = (
    "replaces",
    "which is at fault",
    "going on without",
    "is to go on without it",
    "to take in",
    "still starting",
    "to answer, so that",
    "for its devices",
    "gave up waiting",
)


@pytest.mark.parametrize(
    "seeds", [range(800), pytest.param(range(800, 12_000), marks=pytest.mark.slow)], ids=["some", "many"]
)
def test_stalls_spares_and_signals_in_any_order_keep_the_invariants(seeds):
    seen = set()
    for seed in seeds:
        print("seed", seed)
        cluster = simulate(seed)
        job, plans = cluster.job, cluster.said(events.Planned)
        (verdict,) = cluster.said(Verdict)
        if not plans:  # it was stopped while a host held up the start
            assert verdict.status != "succeeded"
            continue

        assert (verdict.exit_code == 0) == (verdict.status == "succeeded") == (verdict.cause is None)
        if verdict.status == "succeeded":
            finished = {rank for agent in cluster.agents.values() for rank in agent.finished}
            assert finished == set(range(2 * len(plans[-1].hosts)))

        assert [plan.attempt for plan in plans] == list(range(1, verdict.attempts + 1))
        assert [each.attempt for each in verdict.earlier][: len(plans) - 1] == list(range(1, len(plans)))
        assert all(0 <= each.cost <= verdict.seconds for each in verdict.earlier)
        assert len(cluster.said(events.Retrying)) <= job.max_restarts
        assert {each.attempt for each in verdict.earlier} <= {each.attempt for each in cluster.said(FailedAttempt)}
        if verdict.cause and verdict.cause.saved:
            saved = {rank: call for agent in cluster.agents.values() for rank, call in agent.saved.items()}
            assert (len(saved), len(set(saved.values()))) == (2 * len(plans[-1].hosts), 1)
            seen.add("saved")
        for plan in plans:
            assert cluster.host_range[0] <= len(plan.hosts) <= cluster.host_range[1]
            places = [place for _, place in cluster.starts if place.attempt == plan.attempt]
            assert [place.first_rank for place in places] in ([], list(range(0, 2 * len(plan.hosts), 2)))

        causes = [each.cause.kind for each in (*verdict.earlier, verdict) if each.cause]
        assert job.hang_timeout or "hang" not in causes
        assert "OldNews" not in repr(verdict)
        seen |= {*causes, verdict.status, *(type(event) for event in cluster.recorded)}
        seen |= {word for word in REGROUPINGS for notice in cluster.said(events.Notice) if word in notice.text}
        seen.add((verdict.status, "restarted" if verdict.earlier else "at once"))
    assert {"succeeded", "exception", "hang", "mismatch", "early-exit", "host-lost", "preempted"} <= seen
    assert {events.Stalled, events.StallEnded, events.Retrying, "saved", *REGROUPINGS} <= seen
    assert {(status, "restarted") for status in ("succeeded", "failed", "stopped")} <= seen


def test_a_job_that_only_pauses_is_never_stopped():
    warnings = 0
    for seed in range(50):
        chance = random.Random(seed)
        cluster = Cluster(random_plan(chance, hang_timeout=None), chance)
        for _ in range(200):
            if chance.random() < 0.05:
                cluster.stuck = None if cluster.stuck else "sleep"
            cluster.step()
            cluster.deliver(0.8)
            cluster.wait(chance.random() * 2)
        for _ in range(3):
            cluster.finish()
            cluster.deliver(1)
        (verdict,) = cluster.said(Verdict)
        assert (verdict.status, verdict.attempts) == ("succeeded", 1), seed
        warnings += len(cluster.said(events.Stalled))
    assert warnings > 50
