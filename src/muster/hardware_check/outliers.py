"""Choose what to measure next, and decide which devices, hosts and links are outliers. This does no I/O.

A slow host slows every pair that it is in, so a host is judged by its best pair. Other work on a machine can only make
a measurement slower, so nothing is called slow until it has been slow several times.
"""

from __future__ import annotations

from typing import NamedTuple

_FIRST_ROUNDS = 3  # With up to four hosts, these rounds hold every possible pair.
_MOST_ROUNDS = 12
_TIMES_SLOW = 3
# A result is slow below this share of the typical one. CPUs, and gloo with them, share their time with other work.
_GPU_MATMUL_SHARE, _NCCL_SHARE, _CPU_SHARE = 0.8, 0.7, 1 / 3
CPU = "CPU"
RESULT_PREFIX = "hardware check: "  # Starts each line in which rank 0 prints measurements, as JSON.


class Matmul(NamedTuple):
    """One measurement of one rank's device."""

    rank: int
    host: int
    model: str = ""  # The GPU's name, or `CPU`. It is empty if the measurement failed.
    uuid: str = ""
    flops: float = 0.0
    error: str = ""


class AllReduce(NamedTuple):
    """One measurement among all ranks of two hosts, or of the only host."""

    hosts: tuple[int, ...]
    backend: str
    bandwidth: float = 0.0  # Bus bandwidth in bytes per second, which allows for the number of ranks.
    error: str = ""


class Judgement(NamedTuple):
    """The best result of a device, a host or a pair of hosts, and how it compares."""

    status: str  # "ok", "slow", "failed" or "untested"
    best: float = 0.0
    typical: float | None = None  # None if there is nothing to compare it with.
    error: str = ""


def judge_devices(matmuls: list[Matmul]) -> dict[int, Judgement]:
    """Judge each rank's device against the devices of the same model."""
    best: dict[int, Matmul] = {}
    for each in sorted(matmuls, key=lambda each: (bool(each.error), each.flops)):  # A failure outranks any result.
        best[each.rank] = each
    by_model: dict[str, list[float]] = {}
    for each in best.values():
        by_model.setdefault(each.model, []).append(each.flops)
    typical = {model: _typical(results) if len(results) > 1 else None for model, results in by_model.items()}
    judged = {}
    for rank, each in sorted(best.items()):
        if each.error:
            judged[rank] = Judgement("failed", error=each.error)
        else:
            share = _CPU_SHARE if each.model == CPU else _GPU_MATMUL_SHARE
            judged[rank] = _compare(each.flops, typical[each.model], share)
    return judged


def next_matmuls(matmuls: list[Matmul]) -> list[int]:
    """Return the ranks whose devices look slow, and have to be measured again."""
    slow = [rank for rank, judgement in judge_devices(matmuls).items() if judgement.status == "slow"]
    return [rank for rank in slow if sum(each.rank == rank for each in matmuls) < _TIMES_SLOW]


class Network:
    """What the all-reduces so far show about `hosts`."""

    def __init__(self, hosts: list[int], all_reduces: list[AllReduce]) -> None:
        self._hosts = hosts
        self._by_pair: dict[tuple[int, ...], list[AllReduce]] = {}
        self._by_host: dict[int, list[AllReduce]] = {host: [] for host in hosts}
        for each in all_reduces:
            self._by_pair.setdefault(each.hosts, []).append(each)
            for host in each.hosts:
                self._by_host[host].append(each)
        working = [best for best in map(_best, self._by_host.values()) if best]
        self._typical = _typical(working) if working and len(self._by_pair) > 1 else None
        self._share = _NCCL_SHARE if all(each.backend == "nccl" for each in all_reduces) else _CPU_SHARE
        self._good = {host for host in hosts if self._judge(self._by_host[host]).status == "ok"}

    def judge_hosts(self) -> dict[int, Judgement]:
        """Judge each host. One is blamed only if it did badly with a partner that did well with another."""
        judged = {}
        for host, results in self._by_host.items():
            is_known = host in self._good or self._times_with_good_host(host)
            judged[host] = self._judge(results) if is_known else Judgement("untested", _best(results))
        return judged

    def judge_links(self) -> dict[tuple[int, ...], Judgement]:
        """Return the pairs that were slow or that ever failed, where neither host is to blame."""
        blamed = {host for host, each in self.judge_hosts().items() if each.status in ("slow", "failed")}
        judged = {}
        for pair, results in self._by_pair.items():
            judgement, error = self._judge(results), _last_error(results)
            if blamed.isdisjoint(pair) and (error or judgement.status == "slow"):
                judged[pair] = judgement._replace(status="failed", error=error) if error else judgement
        return judged

    def next_round(self, number: int) -> list[tuple[int, ...]]:
        """Return the pairs that round `number` measures at the same time, or none if the test is over."""
        seats = len(self._hosts) + len(self._hosts) % 2
        if len(self._hosts) < 2 or number >= _MOST_ROUNDS:
            return []
        return self._round_robin(number) if number < min(_FIRST_ROUNDS, seats - 1) else self._retests()

    def _round_robin(self, number: int) -> list[tuple[int, ...]]:
        """Give each host a new partner. Of an odd number of hosts, another one sits out each round."""
        circle = self._hosts if len(self._hosts) % 2 else self._hosts[:-1]
        circle = circle[number:] + circle[:number]
        pairs = [(circle[step], circle[-step]) for step in range(1, len(circle) // 2 + 1)]
        if len(circle) < len(self._hosts):
            pairs.append((circle[0], self._hosts[-1]))
        return [tuple(sorted(pair)) for pair in pairs]

    def _retests(self) -> list[tuple[int, ...]]:
        """Pair each suspect host with a good one, preferably a new one, and repeat the slow pairs of good hosts."""
        free = set(self._good)
        pairs: list[tuple[int, ...]] = []
        for host in sorted(set(self._hosts) - self._good, key=self._times_with_good_host):
            if free and self._times_with_good_host(host) < _TIMES_SLOW:
                met = [other for each in self._by_host[host] for other in each.hosts]
                partner = min(sorted(free), key=met.count)
                free.remove(partner)
                pairs.append(tuple(sorted((host, partner))))
        for pair, judgement in self.judge_links().items():
            if judgement.status == "slow" and len(self._by_pair[pair]) < _TIMES_SLOW and free.issuperset(pair):
                free.difference_update(pair)
                pairs.append(pair)
        return pairs

    def _times_with_good_host(self, host: int) -> int:
        return sum(not self._good.isdisjoint(each.hosts) for each in self._by_host[host])

    def _judge(self, results: list[AllReduce]) -> Judgement:
        if best := _best(results):
            return _compare(best, self._typical, self._share)
        return Judgement("failed" if results else "untested", error=_last_error(results))


def hosts_to_pair(matmuls: list[Matmul]) -> list[int]:
    """Return the hosts whose devices all work. Any other would only make its partners fail."""
    return sorted({each.host for each in matmuls} - {each.host for each in matmuls if each.error})


def _best(results: list[AllReduce]) -> float:
    return max((each.bandwidth for each in results), default=0.0)


def _last_error(results: list[AllReduce]) -> str:
    return next((each.error for each in reversed(results) if each.error), "")


def _typical(results: list[float]) -> float:
    """Return the upper quartile. Unlike the median, it is still a healthy result when half of them are slow."""
    return sorted(results, reverse=True)[len(results) // 4]


def _compare(best: float, typical: float | None, share: float) -> Judgement:
    return Judgement("slow" if typical and best < share * typical else "ok", best, typical)
