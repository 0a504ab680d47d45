"""Every state of the coordinator, and every way from one state to another.

The state of a job has three parts, each with its own table:

- `Phase` is what the coordinator is waiting for.
- `Goal` is what is to happen when the current attempt has ended.
- `Save` is how far a request for a checkpoint has got. It exists only from such a request to the end of the attempt.

A host that follows the leader of a rendezvous has only a `FollowerPhase`.

The other modules here decide which `Trigger` to fire, and keep the data that goes with a state, such as its deadline.
Firing a trigger that a table does not list is a bug in Muster, and raises.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Generic, TypeVar


class Phase(Enum):
    """What the coordinator is waiting for."""

    STARTING_HOSTS = auto()  # Each host is to report its ranks, its preflight findings and whom it can reach.
    OPENING_STORE = auto()  # The first host is to report the port of the TCPStore.
    RUNNING = auto()  # Ranks are running. While they write a requested checkpoint, no failure ends this phase.
    COLLECTING_EVIDENCE = auto()  # After a failure, a short wait for its cause, or for ranks with the same error.
    COLLECTING_HISTORY = auto()  # The same, once ranks have also been asked for their recent collectives.
    STOPPING = auto()  # Every host is to report that its processes have ended.
    CHECKING_HEALTH = auto()  # After a failure or before a restart, hosts are to report on their hardware.
    AWAITING_DEVICES = auto()  # Processes that survived SIGKILL are to end, and their GPU memory is to be freed.
    AWAITING_HOSTS = auto()  # Too few hosts are left, and more may join the rendezvous.
    AWAITING_LOST_RANKS = auto()  # The ranks of an unreachable host are given time to stop by themselves.
    WRITING_SNAPSHOT = auto()  # The job has failed for good, and hosts are to write its last snapshot as a save.
    DONE = auto()


class Goal(Enum):
    """What is to happen when the current attempt has ended."""

    TRAIN = auto()  # The job ends if the attempt succeeded. Otherwise the restart policy decides.
    ADD_HOST = auto()  # A host has joined late, so the job restarts with it.
    DROP_HOST = auto()  # A host was signalled and can be spared, so the job restarts without it.
    STOP = auto()  # The job was asked to stop, and that request is its cause.
    STOP_AFTER_END = auto()  # The job was asked to stop when the attempt had already ended by itself.


class Save(Enum):
    """How far a request for a checkpoint has got."""

    AGREEING = auto()  # Hosts are to report their ranks' calls of `should_stop()`, so that all stop at the same call.
    SAVING = auto()  # `should_stop()` returns true from the agreed call on.
    SIGNALLED = auto()  # The script does not call `should_stop()`, so its ranks were sent the signal instead.
    ABANDONED = auto()  # The ranks are stuck, or have run out of time.


class FollowerPhase(Enum):
    """What a host that follows the leader of a rendezvous is waiting for."""

    CONNECTING = auto()
    FOLLOWING = auto()
    STOPPING = auto()  # There is no leader, so the host ends its own ranks.
    DONE = auto()


class Trigger(Enum):
    """What moves a state."""

    HOSTS_READY = auto()
    STORE_OPENED = auto()
    FAILURE_SEEN = auto()
    HISTORY_REQUESTED = auto()
    STOP_RANKS = auto()
    HEALTH_REQUESTED = auto()
    RESTART = auto()
    DEVICES_HELD = auto()
    TOO_FEW_HOSTS = auto()
    LOST_RANKS_MAY_RUN = auto()
    SNAPSHOT_REQUESTED = auto()
    FINISH = auto()

    HOST_JOINED = auto()
    HOST_SIGNALLED = auto()
    STOP_REQUESTED = auto()
    STOP_REQUESTED_LATE = auto()

    CALL_AGREED = auto()
    NO_CALLS_SEEN = auto()
    GIVE_UP = auto()

    WELCOMED = auto()


BEFORE_A_RESTART = (Phase.AWAITING_DEVICES, Phase.AWAITING_HOSTS, Phase.AWAITING_LOST_RANKS)
AFTER_A_FAILURE = (Phase.COLLECTING_EVIDENCE, Phase.COLLECTING_HISTORY)

PHASES: Mapping[Phase, Mapping[Trigger, Phase]] = {
    Phase.STARTING_HOSTS: {
        Trigger.HOSTS_READY: Phase.OPENING_STORE,
        Trigger.LOST_RANKS_MAY_RUN: Phase.AWAITING_LOST_RANKS,  # They are those of an earlier coordinator.
        Trigger.STOP_RANKS: Phase.STOPPING,
        Trigger.FINISH: Phase.DONE,  # `muster check` starts no rank.
    },
    Phase.OPENING_STORE: {
        Trigger.STORE_OPENED: Phase.RUNNING,
        Trigger.FAILURE_SEEN: Phase.COLLECTING_EVIDENCE,
        Trigger.STOP_RANKS: Phase.STOPPING,
    },
    Phase.RUNNING: {
        Trigger.FAILURE_SEEN: Phase.COLLECTING_EVIDENCE,
        Trigger.STOP_RANKS: Phase.STOPPING,
    },
    Phase.COLLECTING_EVIDENCE: {
        Trigger.HISTORY_REQUESTED: Phase.COLLECTING_HISTORY,
        Trigger.STOP_RANKS: Phase.STOPPING,
    },
    Phase.COLLECTING_HISTORY: {
        Trigger.STOP_RANKS: Phase.STOPPING,
    },
    Phase.STOPPING: {
        Trigger.STOP_RANKS: Phase.STOPPING,  # A second Ctrl-C shortens the wait.
        Trigger.HEALTH_REQUESTED: Phase.CHECKING_HEALTH,
        Trigger.RESTART: Phase.AWAITING_DEVICES,
        Trigger.SNAPSHOT_REQUESTED: Phase.WRITING_SNAPSHOT,
        Trigger.FINISH: Phase.DONE,
    },
    Phase.CHECKING_HEALTH: {
        Trigger.STOP_RANKS: Phase.STOPPING,
        Trigger.RESTART: Phase.AWAITING_DEVICES,
        Trigger.SNAPSHOT_REQUESTED: Phase.WRITING_SNAPSHOT,
        Trigger.FINISH: Phase.DONE,
    },
    # Before a restart the three conditions are tested again after every event, so each wait can lead to any other.
    **{
        phase: {
            Trigger.DEVICES_HELD: Phase.AWAITING_DEVICES,
            Trigger.TOO_FEW_HOSTS: Phase.AWAITING_HOSTS,
            Trigger.LOST_RANKS_MAY_RUN: Phase.AWAITING_LOST_RANKS,
            Trigger.HOSTS_READY: Phase.OPENING_STORE,
            Trigger.STOP_RANKS: Phase.STOPPING,
            Trigger.SNAPSHOT_REQUESTED: Phase.WRITING_SNAPSHOT,
            Trigger.FINISH: Phase.DONE,
        }
        for phase in BEFORE_A_RESTART
    },
    Phase.WRITING_SNAPSHOT: {Trigger.FINISH: Phase.DONE},
    Phase.DONE: {},
}

GOALS: Mapping[Goal, Mapping[Trigger, Goal]] = {
    Goal.TRAIN: {
        Trigger.HOST_JOINED: Goal.ADD_HOST,
        Trigger.HOST_SIGNALLED: Goal.DROP_HOST,
        Trigger.STOP_REQUESTED: Goal.STOP,
        Trigger.STOP_REQUESTED_LATE: Goal.STOP_AFTER_END,
        Trigger.RESTART: Goal.TRAIN,
    },
    Goal.ADD_HOST: {
        Trigger.HOST_SIGNALLED: Goal.DROP_HOST,
        Trigger.STOP_REQUESTED: Goal.STOP,
        Trigger.STOP_REQUESTED_LATE: Goal.STOP_AFTER_END,
        Trigger.RESTART: Goal.TRAIN,
    },
    Goal.DROP_HOST: {
        Trigger.HOST_SIGNALLED: Goal.DROP_HOST,
        Trigger.STOP_REQUESTED: Goal.STOP,
        Trigger.STOP_REQUESTED_LATE: Goal.STOP_AFTER_END,
        Trigger.RESTART: Goal.TRAIN,
    },
    Goal.STOP: {},
    Goal.STOP_AFTER_END: {
        Trigger.RESTART: Goal.STOP,  # The job would have gone on, so the request is its cause after all.
    },
}

SAVES: Mapping[Save, Mapping[Trigger, Save]] = {
    Save.AGREEING: {
        Trigger.CALL_AGREED: Save.SAVING,
        Trigger.NO_CALLS_SEEN: Save.SIGNALLED,
        Trigger.GIVE_UP: Save.ABANDONED,
    },
    Save.SAVING: {Trigger.GIVE_UP: Save.ABANDONED},
    Save.SIGNALLED: {Trigger.GIVE_UP: Save.ABANDONED},
    Save.ABANDONED: {Trigger.GIVE_UP: Save.ABANDONED},
}

FOLLOWER_PHASES: Mapping[FollowerPhase, Mapping[Trigger, FollowerPhase]] = {
    FollowerPhase.CONNECTING: {
        Trigger.WELCOMED: FollowerPhase.FOLLOWING,
        Trigger.STOP_RANKS: FollowerPhase.STOPPING,
        Trigger.FINISH: FollowerPhase.DONE,
    },
    FollowerPhase.FOLLOWING: {
        Trigger.STOP_RANKS: FollowerPhase.STOPPING,
        Trigger.FINISH: FollowerPhase.DONE,
    },
    FollowerPhase.STOPPING: {Trigger.FINISH: FollowerPhase.DONE},
    FollowerPhase.DONE: {},
}

S = TypeVar("S", bound=Enum)


class State(Generic[S]):
    """The current position in one of the tables, which starts at the table's first row."""

    def __init__(self, table: Mapping[S, Mapping[Trigger, S]]) -> None:
        self._table = table
        self.value = next(iter(table))

    def fire(self, trigger: Trigger) -> None:
        """Move to the state that the table gives for this trigger."""
        if trigger not in self._table[self.value]:
            raise RuntimeError(f"the coordinator has no transition from {self.value} on {trigger}")
        self.value = self._table[self.value][trigger]
