"""One verdict for a SkyPilot job, from those of its nodes and SkyPilot's own status."""

from collections.abc import Sequence

from muster import formatting
from muster.protocol.verdict import Cause, Verdict

_SECONDARY = ("preempted", "interrupted", "host-lost")  # what SkyPilot's stopping of the other nodes looks like


def conclude(blank: Verdict, status: str, heard: Sequence[Verdict], last_lines: Sequence[str]) -> Verdict:
    """`blank` has the run's name and time. Only SkyPilot can say that every node succeeded."""
    failed = [(verdict, verdict.cause) for verdict in heard if verdict.cause]
    own = [each for each in failed if each[1].kind not in _SECONDARY]
    if status == "CANCELLED" and not own:
        text = "the SkyPilot job was cancelled"
        return blank._replace(status="stopped", exit_code=143, cause=Cause("interrupted", text, text))
    if not failed:
        if status == "SUCCEEDED":
            return blank._replace(status="succeeded", exit_code=0)
        text = f"SkyPilot gives the job as {status}, and no node sent a verdict"
        evidence = ("The end of its log:", *(f"    {formatting.shorten(line, 200)}" for line in last_lines))
        cause = Cause("setup" if status == "FAILED_SETUP" else "unknown", text, text, logs=f"muster logs {blank.run}")
        cause = cause._replace(evidence=evidence if last_lines else ())
        return blank._replace(status="failed", exit_code=1, cause=cause)
    verdict, cause = (own or failed)[0]
    named = cause.hosts
    hosts = (host for _, other in failed if other.summary == cause.summary for host in other.hosts)
    cause = cause._replace(hosts=tuple(dict.fromkeys(hosts)), logs=f"muster logs {blank.run}")
    if others := [host for host in cause.hosts if host not in named]:
        cause = cause._replace(
            aftermath=f"{cause.aftermath or ''} It failed so on {formatting.listing(others)} too.".strip()
        )
    return verdict._replace(run=blank.run, seconds=blank.seconds, cause=cause)
