"""Finds the ranks of a live run that are training, for the commands that put a question to them."""

from typing import NamedTuple

from muster.diagnosis.rank_outcomes import RankOutcomes
from muster.errors import MusterError
from muster.protocol import events
from muster.runs.reader import Run
from muster.schedulers.runs import current_verdict, find_run, is_alive


class TrainingRanks(NamedTuple):
    """Which ranks to ask. `inner` and `group` address them, as in `AskStacks`."""

    ranks: RankOutcomes
    expected: int  # How many answers to wait for.
    inner: str = ""
    group: int = 0
    leader: str = ""  # On a follower of a rendezvous, which can ask only its own ranks, the host that leads the job.


def find_live_run(name: str | None) -> Run:
    """Find a run whose job is running, and say why if there is none."""
    run = find_run(name, prefer_live=True, to_ask=True)
    if waiting := current_verdict(run).waiting:
        raise MusterError(f"{run.name} has no ranks now: {waiting}")
    if not is_alive(run) or not run.opened:
        raise MusterError(f"{run.name} is not running", hint=f"`muster why {run.name}` says how it ended")
    return run


def training_ranks(run: Run) -> TrainingRanks:
    """Choose the ranks that are training: a nested job's, else those that the script started, else the run's."""
    if not (run.opened and run.plan):
        raise MusterError(f"{run.name} has started no rank yet", hint="its screen says what it is waiting for")
    folder, hosts, nested = run.opened.folder, run.plan.hosts, run.nested_job
    if not nested and (group := next((each for each in reversed(run.own_groups.values()) if each.live), None)):
        ranks = RankOutcomes(folder, (hosts[0]._replace(ranks=group.size),))
        ranks.unseen = set(range(group.size)) - group.seen
        return TrainingRanks(ranks, len(group.live), group=group.number)
    if not nested and run.is_command:
        hint = "a process becomes a rank when a launcher starts it, or when it calls init_process_group"
        raise MusterError(f"{run.name} has no ranks now", hint=hint)
    ranks = RankOutcomes(nested.folder, nested.hosts) if nested else RankOutcomes(folder, hosts)
    found = TrainingRanks(ranks, ranks.size, inner=nested.endpoint if nested else "")
    arrived = [entry.event for entry in run.entries() if isinstance(entry.event, events.Arrived)]
    if len(arrived) == 1 < len(hosts):
        leader = next((host for host in ranks.hosts if not host.stream), ranks.hosts[0])
        return found._replace(expected=arrived[0].ranks, leader=leader.name)
    return found
