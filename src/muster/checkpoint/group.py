"""The gloo process groups over which ranks agree on checkpoints and exchange their parts."""

import datetime
from typing import Any

import torch
import torch.distributed as dist

from muster.checkpoint.errors import CheckpointError
from muster.data.distributed import rank_info

_TIMEOUT = datetime.timedelta(hours=2)  # One rank may wait here while another writes its part to a slow store.
_MESSAGE_BYTES = 1 << 28


class Group:
    """All ranks, or the only one. Creating it is a collective, and each thread needs one of its own."""

    def __init__(self) -> None:
        self.rank, self.size, _ = rank_info()
        if self.size > 1 and not dist.is_initialized():
            raise CheckpointError(
                f"this job has {self.size} ranks, but they have no process group",
                hint="call torch.distributed.init_process_group before you create the Saver",
            )
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""
        values = [value] * self.size
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return values

    def first_problem(self, problem: str | None) -> str | None:
        """Return the problem of the lowest rank that has one."""
        return next(filter(None, self.gather(problem)), None)

    def gather_numbers(self, *numbers: float) -> list[list[float]]:
        """Return, for each number, its value on every rank. This takes one collective, where `gather` takes two."""
        if not self._group:
            return [[number] for number in numbers]
        table = torch.empty(self.size, len(numbers), dtype=torch.float64, device="cpu")
        dist.all_gather(list(table), torch.tensor(numbers, dtype=torch.float64, device="cpu"), self._group)
        columns: list[list[float]] = table.T.tolist()
        return columns

    def send(self, data: torch.Tensor, to: int) -> list[Any]:
        """Start sending bytes. Pass the result to `wait`."""
        return [dist.isend(block, to, self._group) for block in data.split(_MESSAGE_BYTES)]

    def receive(self, data: torch.Tensor, source: int) -> list[Any]:
        """Start receiving bytes into `data`. Pass the result to `wait`."""
        return [dist.irecv(block, source, self._group) for block in data.split(_MESSAGE_BYTES)]

    def broadcast(self, data: torch.Tensor, source: int) -> None:
        """Fill `data` on every rank from that of `source`."""
        dist.broadcast(data, source, self._group)

    def close(self) -> None:
        """Close the group's connections."""
        if self._group and dist.is_initialized():
            dist.destroy_process_group(self._group)
        self._group = None


def wait(transfers: list[Any]) -> None:
    """Wait for what `Group.send` and `Group.receive` have started."""
    for transfer in transfers:
        transfer.wait()


class Hosts:
    """Which ranks share a host. Creating it is a collective, in which each rank gives a name for its own host."""

    def __init__(self, group: Group, name: str) -> None:
        by_name: dict[str, list[int]] = {}
        for rank, each in enumerate(group.gather(name)):
            by_name.setdefault(each, []).append(rank)
        self.ranks = list(by_name.values())
        self.own = by_name[name]
        self.local_rank = self.own.index(group.rank)
        self.index_of = {rank: index for index, ranks in enumerate(self.ranks) for rank in ranks}
