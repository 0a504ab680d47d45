"""How the launch commands differ in choosing hosts and ranks. `request.resolve` is given one of these objects.

`Launcher` itself has the rules of `muster run`. `torchrun.py` and `deepspeed.py` have those of the original launchers.
"""

import os

from muster.job.conventions import RUN
from muster.job.options import Notices, Options
from muster.launch.hosts import HostChoice
from muster.schedulers.base import Allocation


class Launcher:
    """The rules of `muster run`."""

    conventions = RUN
    runs_task_files = True
    joins_copies = True  # When srun starts the command several times, the copies form one job.
    range_implies_restarts = True  # --nnodes MIN:MAX allows one restart for each host that the job can lose.
    lists_allocated_hosts = False  # Inside an allocation, the scheduler's engine reaches the hosts that are listed.
    heeds_store_opt_out = True  # TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 makes rank 0 serve the TCPStore.

    def wants_allocated_hosts(self, options: Options, *, is_submitted: bool) -> bool:
        """Return whether a command that lists no hosts runs on all hosts of the scheduler's allocation."""
        return True

    def nnodes_picks_hosts(self, choice: HostChoice) -> bool:
        """Return whether --nnodes says how many of the chosen hosts to use."""
        return choice.rendezvous is None

    def arrange(self, choice: HostChoice, allocation: Allocation, notices: Notices) -> HostChoice:
        """Apply the launcher's own flags for MASTER_ADDR, MASTER_PORT and the rendezvous."""
        return choice

    def ranks_per_host(self, options: Options, choice: HostChoice, allocation: Allocation) -> int | str | None:
        """Return the value of `Job.ranks_per_host`."""
        return allocation.ranks_per_host or options.ranks

    def environment(self) -> dict[str, str]:
        """Return the environment variables that the launcher's flags set for the ranks."""
        return {}


class OriginalLauncher(Launcher):
    """What torchrun and deepspeed have in common: their flags say where to run, and keep that meaning under Slurm."""

    runs_task_files = False

    def wants_allocated_hosts(self, options: Options, *, is_submitted: bool) -> bool:
        return is_submitted


class Exec(Launcher):
    """The rules of `muster exec`, for the launches that its command will make."""

    runs_task_files = False
    joins_copies = False  # Each of srun's tasks runs the command, as it would without Muster.
    heeds_store_opt_out = False

    def wants_allocated_hosts(self, options: Options, *, is_submitted: bool) -> bool:
        return is_submitted or options.nnodes is not None


def new_run_id() -> str:
    """Return a random UUID, without the 10 ms that importing `uuid` takes."""
    digits = os.urandom(16).hex()
    return f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:]}"
