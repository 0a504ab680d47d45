"""Turn the check's measurements into its JSON, and that into tables."""

from typing import Any

from muster import formatting
from muster.hardware_check import outliers
from muster.hardware_check.job import Collector
from muster.hardware_check.outliers import Judgement
from muster.protocol.verdict import Verdict

Json = dict[str, Any]
_BAD = ("slow", "failed")


def as_json(collected: Collector, verdict: Verdict) -> Json:
    """Return what `--json` prints. `problems` is empty if the hardware passed."""
    names = [host.name for host in collected.hosts]
    network = outliers.Network(outliers.hosts_to_pair(collected.matmuls), collected.all_reduces)
    judged = network.judge_hosts()
    report: Json = {
        "devices": _devices(collected),
        "hosts": [
            {"host": name, **_fields(judged.get(index, Judgement("untested")), "bytes_per_second")}
            for index, name in enumerate(names)
        ],
        "links": [
            {"hosts": [names[host] for host in pair], **_fields(judgement, "bytes_per_second")}
            for pair, judgement in network.judge_links().items()
        ],
        "all_reduces": [
            {
                "hosts": [names[host] for host in each.hosts],
                "backend": each.backend,
                "bytes_per_second": each.bandwidth or None,
                "error": each.error or None,
            }
            for each in collected.all_reduces
        ],
        "health": [
            {"host": host, "severity": fault.severity, "text": fault.sentence(host), "evidence": list(fault.evidence)}
            for host, fault in collected.faults
        ],
    }
    problems = _problems(report)
    if verdict.cause:
        problems.append(f"the test did not finish: {verdict.cause.summary}")
    return {"run": verdict.run, "passed": not problems, "problems": problems, **report}


def _devices(collected: Collector) -> list[Json]:
    measured = {each.rank: each for each in collected.matmuls}
    devices = []
    for rank, judgement in outliers.judge_devices(collected.matmuls).items():
        matmul = measured[rank]
        host = collected.hosts[matmul.host]
        local_rank = rank - host.first_rank
        gpu = host.devices[local_rank] if local_rank < len(host.devices) else None
        if gpu is not None and matmul.model == outliers.CPU:
            judgement = Judgement("failed", error="torch.cuda.is_available() is false, though the host has this GPU")
        identity = {"host": host.name, "rank": rank, "gpu": gpu, "model": matmul.model or None}
        devices.append({**identity, "uuid": matmul.uuid or None, **_fields(judgement, "flops")})
    return devices


def _fields(judgement: Judgement, unit: str) -> Json:
    status, best, typical, error = judgement
    return {
        "status": status,
        unit: best or None,
        "of_typical": best / typical if typical else None,
        "error": error or None,
    }


def _problems(report: Json) -> list[str]:
    subjects = [
        *((f"the matmul on {_device_name(each)} of {each['host']}", each) for each in report["devices"]),
        *((f"every all-reduce with {each['host']}", each) for each in report["hosts"]),
        *((f"the all-reduce of {' and '.join(each['hosts'])}", each) for each in report["links"]),
    ]
    problems = []
    for subject, each in subjects:
        if each["status"] == "slow":
            problems.append(f"{subject} is slow, at {each['of_typical']:.0%} of the typical speed")
        elif each["status"] == "failed":
            problems.append(f"{subject} failed: {each['error']}")
    return problems


def as_text(report: Json) -> str:
    """Return the tables, in which `!` marks an outlier, and the conclusion."""
    devices = [
        _row(each, [each["host"], _device_name(each), each["model"] or ""], each["flops"], "FLOP/s")
        for each in report["devices"]
    ]
    network = [
        _row(each, [each.get("host") or " + ".join(each["hosts"])], each["bytes_per_second"], "B/s")
        for each in [*report["hosts"], *report["links"]]
    ]
    blocks = [formatting.table([["", "HOST", "DEVICE", "MODEL", "MATMUL", "OF TYPICAL", "RESULT"], *devices], (4, 5))]
    if report["all_reduces"]:
        blocks.append(formatting.table([["", "HOST", "BEST ALL-REDUCE", "OF TYPICAL", "RESULT"], *network], (2, 3)))
    health = [
        line for each in report["health"] for line in (f"  {each['text']}", *(f"    {e}" for e in each["evidence"]))
    ]
    blocks.append(["The passive checks found:", *health] if health else ["The passive checks found nothing."])
    conclusion = [f"! {problem}" for problem in report["problems"]] or ["No test failed, and none was an outlier."]
    if len({tuple(each["hosts"]) for each in report["all_reduces"]}) == 1:
        conclusion.append("Comparing all-reduces, to find a slow or faulty host, takes three working hosts or more.")
    return formatting.printable("\n\n".join("\n".join(block) for block in [*blocks, conclusion]))


def _device_name(device: Json) -> str:
    return f"rank {device['rank']}" if device["gpu"] is None else f"GPU {device['gpu']}"


def _row(result: Json, names: list[str], speed: float | None, unit: str) -> list[str]:
    share = f"{result['of_typical']:.0%}" if result["of_typical"] else "-"
    return ["!" if result["status"] in _BAD else "", *names, _speed(speed, unit), share, result["status"]]


def _speed(value: float | None, unit: str) -> str:
    if not value:
        return "-"
    prefix, size = next(((p, size) for p, size in (("T", 1e12), ("G", 1e9)) if value >= size), ("M", 1e6))
    return f"{value / size:.1f} {prefix}{unit}"
