"""Finds the step and the ranks on which an attempt's loss first became NaN or infinite."""

from muster import formatting
from muster.protocol.events import LossNotFinite, Notice
from muster.protocol.verdict import Cause

# One rank's NaN reaches the others a step later, and their reports may arrive first. Agents look four times a second.
REPORT_WAIT = 0.6


class NotFiniteLoss:
    """Collects the ranks' reports for a moment, and then names the earliest, once."""

    def __init__(self) -> None:
        self.due: float | None = None
        self._earliest: dict[LossNotFinite, str] = {}  # The reports of the lowest step, each with its host.

    def add(self, report: LossNotFinite, host: str, now: float) -> None:
        """Take in one rank's first loss that was not finite."""
        first = next(iter(self._earliest), None)
        if first is None:
            self.due = now + REPORT_WAIT
        if first is None or report.step < first.step:
            self._earliest = {report: host}
        elif report.step == first.step:
            self._earliest[report] = host

    def conclude(self, *, ends_job: bool) -> list[Cause | Notice]:
        """Return the cause or the notice, unless there is nothing to tell or it has been told."""
        if self.due is None:
            return []
        self.due = None
        reports = sorted(self._earliest)
        ranks = sorted({report.rank for report in reports})
        hosts = tuple(dict.fromkeys(self._earliest[report] for report in reports))
        where = f"{formatting.ranks(ranks)} on {formatting.listing(hosts, 3)}"
        text = formatting.printable(f"the loss became {reports[0].value} at step {reports[0].step}, first on {where}")
        if not ends_job:
            return [Notice(text, topic="not-finite")]
        aftermath = "--fail-on-nan ended the job. A checkpoint from that step on may hold weights that are not finite."
        hint = "look at that step's batch and at the learning rate; torch.autograd.detect_anomaly() names the operation"
        return [Cause("not-finite", text, text, tuple(ranks), hosts, hint=hint, aftermath=aftermath)]
