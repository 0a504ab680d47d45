"""The program of the check's ranks. Its argument is the timeout of one measurement, in seconds.

Rank 0 announces each step through the job's TCPStore, gathers the results, and prints them. The ranks themselves join
no process group and never touch a GPU, so they outlive whatever happens to a measurement.
"""

from __future__ import annotations

import datetime
import json
import os
import sys
from typing import Any

import torch.distributed as dist

from muster.hardware_check import measure, outliers
from muster.hardware_check.outliers import AllReduce, Matmul

_STORE_MARGIN = 300.0  # One host may take minutes longer than another to import torch.


class _Rank:
    def __init__(self, timeout: float) -> None:
        limit = datetime.timedelta(seconds=timeout + _STORE_MARGIN)
        store, self.rank, self.size = next(dist.rendezvous("env://", timeout=limit))
        self._store, self._timeout, self._steps = dist.PrefixStore("hardware-check", store), timeout, 0

    def follow(self) -> None:
        """Take part in each step that rank 0 announces, until an empty one."""
        while self._take_step():
            pass

    def lead(self, step: dict[str, Any]) -> list[dict[str, Any]]:
        """Announce a step, take part in it, and return each rank's result."""
        self._store.set(f"{self._steps + 1}", json.dumps(step))
        self._take_step()
        return [json.loads(self._store.get(f"{self._steps}/{rank}")) for rank in range(self.size)]

    def _take_step(self) -> bool:
        self._steps += 1
        step, result = json.loads(self._store.get(f"{self._steps}")), {}
        if self.rank in step.get("matmul", ()):
            result = {"host": int(os.environ["GROUP_RANK"]), **measure.in_child(measure.matmul, self._timeout)}
        for backend, members in step.get("groups", ()):
            if self.rank in members:
                result = self._all_reduce(backend, members)
        self._store.set(f"{self._steps}/{self.rank}", json.dumps(result))
        return bool(step)

    def _all_reduce(self, backend: str, members: list[int]) -> dict[str, Any]:
        name, rank = f"hardware-check/{self._steps}/group-{members[0]}", members.index(self.rank)
        return measure.in_child(
            lambda: measure.all_reduce(name, rank, len(members), backend, self._timeout), self._timeout
        )


def _test_devices(leader: _Rank) -> list[Matmul]:
    matmuls: list[Matmul] = []
    ranks = list(range(leader.size))
    while ranks:
        results = leader.lead({"matmul": ranks})
        matmuls += [Matmul(rank, **results[rank]) for rank in ranks]
        ranks = outliers.next_matmuls(matmuls)
    _print("matmuls", matmuls)
    return matmuls


def _test_network(leader: _Rank, matmuls: list[Matmul]) -> None:
    hosts = outliers.hosts_to_pair(matmuls)
    ranks_of: dict[int, list[int]] = {host: [] for host in hosts}
    for each in matmuls[: leader.size]:
        ranks_of.get(each.host, []).append(each.rank)
    on_cpu = {each.host for each in matmuls if each.model == outliers.CPU}

    def run_round(pairs: list[tuple[int, ...]]) -> list[AllReduce]:
        backends = ["nccl" if on_cpu.isdisjoint(pair) else "gloo" for pair in pairs]
        members = [[rank for host in pair for rank in ranks_of[host]] for pair in pairs]
        results = leader.lead({"groups": [[backends[index], ranks] for index, ranks in enumerate(members)]})
        found = [
            _combine(pair, backends[index], [results[rank] for rank in members[index]])
            for index, pair in enumerate(pairs)
        ]
        _print("all_reduces", found)
        return found

    if len(hosts) == 1 and len(ranks_of[hosts[0]]) > 1:
        run_round([(hosts[0],)])
    all_reduces: list[AllReduce] = []
    rounds = 0
    while pairs := outliers.Network(hosts, all_reduces).next_round(rounds):
        all_reduces += run_round(pairs)
        rounds += 1


def _combine(hosts: tuple[int, ...], backend: str, results: list[dict[str, Any]]) -> AllReduce:
    """Return a group's result. When one rank fails, the others time out, so a timeout is the last error to quote."""
    if errors := [result["error"] for result in results if "error" in result]:
        return AllReduce(hosts, backend, error=min(errors, key=lambda error: error.startswith("did not finish")))
    return AllReduce(hosts, backend, min(result["bandwidth"] for result in results))


def _print(kind: str, results: list[Any]) -> None:
    # The first newline ends any line that a library has left open.
    print(f"\n{outliers.RESULT_PREFIX}{json.dumps({kind: results})}", flush=True)


def main() -> None:
    """Run this rank's part of the check."""
    rank = _Rank(float(sys.argv[1]))
    if rank.rank:
        rank.follow()
    else:
        _test_network(rank, _test_devices(rank))
        rank.lead({})


if __name__ == "__main__":
    main()
