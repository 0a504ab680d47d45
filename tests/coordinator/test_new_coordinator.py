"""A run that goes on under a new coordinator, because the scheduler has replaced a lost host."""

import random
import signal

import pytest

from muster.coordinator.state.actions import LEADER, Record, Send
from muster.coordinator.state.follower import Follower
from muster.coordinator.state.restarts import RunHistory
from muster.job.model import Job, Program
from muster.job.plan import Master, Placement, Plan, Rendezvous
from muster.protocol import codec, commands, events, handshake
from muster.protocol.verdict import Cause, FailedAttempt, Verdict
from muster.runs import layout
from muster.runs.reader import Run
from tests.support.simulation import Cluster, random_plan

HOSTS = (events.PlannedHost("a", 0, 1, stream=0), events.PlannedHost("b", 1, 1, stream=1))


def after(kind, idle=0.0):
    return RunHistory(2, 100.0, (FailedAttempt(2, Cause(kind, "it ended", "it ended"), 50.0),), idle)


def seconds_until_ranks_start(cluster):
    while not cluster.starts:
        cluster.deliver(1)
        cluster.wait(0.1)
    return cluster.now


def seconds_until_a_cut_off_coordinator_has_ended_its_ranks(plan, chance):
    cluster = Cluster(plan._replace(job=plan.job._replace(max_restarts=0)), chance)
    seconds_until_ranks_start(cluster)
    cut_at = cluster.now
    for host, agent in cluster.agents.items():
        agent.cut_at = cut_at if host else None
    while cluster.agents[0].live:
        cluster.step()
        cluster.deliver(1)
        cluster.wait(0.1)
    return cluster.now - cut_at + plan.job.grace(failed=True)  # Ranks may use all of their grace.


def test_the_next_attempt_waits_until_a_coordinator_that_was_cut_off_has_ended_its_ranks():
    compared = 0
    for seed in range(60):
        chance = random.Random(seed)
        plan = random_plan(chance, hang_timeout=None)
        if plan.rendezvous:
            needed = seconds_until_a_cut_off_coordinator_has_ended_its_ranks(plan, chance)
            cluster = Cluster(plan, chance, after(chance.choice(["host-lost", "unknown"])))
            assert seconds_until_ranks_start(cluster) >= needed, seed
            assert cluster.plan.attempt == 3
            compared += 1
    assert compared > 10


@pytest.mark.parametrize("history", [after("preempted"), after("host-lost", idle=500)], ids=["saved", "long ago"])
def test_it_does_not_wait_where_no_rank_can_be_left(history):
    chance = random.Random(1)
    assert seconds_until_ranks_start(Cluster(random_plan(chance), chance, history)) < 1


@pytest.fixture
def follower():
    rendezvous = Rendezvous(2, 2, 29400, 1, is_restarted=True)
    plan = Plan(Job(Program("script", "train.py"), "/work", max_restarts=3), master=Master("a"), rendezvous=rendezvous)
    follower = Follower(plan, "run", 0, after("host-lost"))
    follower.handle(LEADER, handshake.Welcome(""), 0)
    return follower


def starts(follower, planned, attempt):
    follower.handle(LEADER, events.Planned(planned, HOSTS), 0)
    return bool(follower.handle(LEADER, commands.Start(Placement(attempt, 1, 2, 1, 2)), 0))


def test_a_follower_refuses_to_start_an_old_attempt_or_one_attempt_twice(follower):
    assert [starts(follower, *numbers) for numbers in [(2, 2), (3, 2), (3, 3), (3, 3)]] == [False, False, True, False]


def test_a_follower_that_is_cut_off_does_not_let_its_ranks_finish_a_save(follower):
    starts(follower, 3, 3)
    stop = commands.Stop(signal.SIGTERM, 5, spares_saves=False)
    assert follower.handle(LEADER, events.HostLost("silent", fell_silent=True), 20) == [Send(0, stop)]
    (recorded,) = follower.handle(0, events.Cleared(), 21)
    assert isinstance(recorded, Record)
    assert (recorded.event.attempts, recorded.event.cause.kind, len(recorded.event.earlier)) == (3, "host-lost", 1)


def test_a_run_ignores_what_a_paused_coordinator_writes_after_it_was_replaced(tmp_path):
    opened = events.RunOpened(layout.FORMAT, "run", "train.py", "/work")
    too_late = Verdict("run", "failed", 1, 1, 60.0, Cause("host-lost", "lost b", "lost b"))
    recorded = [(1, opened), (1, events.Planned(1, HOSTS)), (2, opened), (2, events.Planned(2, HOSTS)), (1, too_late)]
    lines = [codec.encode(events.Entry(0, None, event, attempt)) + b"\n" for attempt, event in recorded]
    (tmp_path / layout.EVENTS).write_bytes(b"".join(lines))
    run = Run(str(tmp_path))
    assert (run.attempts, run.recorded, len(list(run.entries()))) == (2, None, 4)
