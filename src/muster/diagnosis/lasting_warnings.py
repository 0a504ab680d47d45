"""Keeps the notices about training that the verdict repeats: a loss that is not finite, stragglers and slow-downs."""

from muster.diagnosis import stragglers
from muster.protocol import events

_MOST_NESTED = 20


class LastingWarnings:
    """The first notice of a loss that was not finite, the latest on each other topic, and those of nested jobs."""

    def __init__(self) -> None:
        self._by_topic: dict[str, str] = {}
        self._nested: dict[str, tuple[str, ...]] = {}  # By the nested job's run.

    def add(self, event: events.Event, attempt: int) -> None:
        """Take in any event of the job."""
        prefix = f"in attempt {attempt}, " if attempt > 1 else ""
        match event:
            case events.Notice(text, "not-finite"):
                self._by_topic.setdefault("not-finite", prefix + text)
            case events.Notice(text, "slowdown"):
                self._by_topic["slowdown"] = prefix + text
            case events.Straggling():
                self._by_topic["stragglers"] = prefix + stragglers.describe(event)
            case events.NestedJob() if event.warnings and len(self._nested) < _MOST_NESTED:
                self._nested[event.run] = event.warnings

    @property
    def texts(self) -> tuple[str, ...]:
        """The warnings, with the one about the loss first."""
        own = [self._by_topic[topic] for topic in sorted(self._by_topic)]
        return tuple(dict.fromkeys([*own, *(text for texts in self._nested.values() for text in texts)]))
