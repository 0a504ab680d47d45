"""The metrics that ranks report, which travel as text because JSON has no NaN."""

from collections.abc import Iterable, Mapping

NOT_FINITE = ("nan", "inf", "-inf")


def merge(by_rank: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Combine the metrics of several ranks, the lowest rank's first.

    Each name gets the value of the lowest rank that has one. Only a loss that is not finite counts on any rank.
    """
    merged: dict[str, str] = {}
    for metrics in by_rank:
        for name, value in metrics.items():
            merged.setdefault(name, value)
        if metrics.get("loss") in NOT_FINITE:
            merged["loss"] = metrics["loss"]
    return merged
