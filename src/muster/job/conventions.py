"""The ways in which jobs differ by the command that started them, written as two tables.

Code elsewhere reads these fields, and never asks which command it was.
"""

from typing import Literal, NamedTuple


class Conventions(NamedTuple):
    """What ranks get from their launcher. Scripts that were written for torchrun or deepspeed depend on these."""

    # LOCAL_WORLD_SIZE, GROUP_RANK, TORCHELASTIC_* and the like, torchrun's log directories, and its TCPStore.
    torchrun_variables: bool = False
    # LOCAL_SIZE, CROSS_RANK and CROSS_SIZE.
    deepspeed_variables: bool = False
    # How `${local_rank}` is replaced in arguments. "template" also follows the other rules of `string.Template`.
    local_rank_macro: Literal["none", "plain", "template"] = "none"
    # CUDA_VISIBLE_DEVICES lists only the devices that have a rank.
    narrows_visible_devices: bool = False
    # With several hosts, the working directory is put on PYTHONPATH.
    folder_on_pythonpath: bool = False
    # The TCPStore of a one-host job: on loopback only, on every address, or also known by the host's name.
    one_host_store: Literal["loopback", "any-address", "host-name"] = "any-address"
    # --max-restarts is a number of tries, even for an error that a restart cannot cure.
    retries_any_error: bool = False
    # The program may start ranks by itself, or choose its own MASTER_PORT, and Muster allows for both.
    script_may_launch: bool = False


RUN = Conventions(
    torchrun_variables=True,
    deepspeed_variables=True,
    local_rank_macro="plain",
    one_host_store="loopback",
    script_may_launch=True,
)
TORCHRUN = Conventions(
    torchrun_variables=True, local_rank_macro="template", one_host_store="host-name", retries_any_error=True
)
DEEPSPEED = Conventions(deepspeed_variables=True, narrows_visible_devices=True, folder_on_pythonpath=True)
# A task's shell and a command are not ranks, and get nothing from a launcher.
NO_LAUNCHER = Conventions()


class Supervision(NamedTuple):
    """How Muster treats the processes that it starts."""

    # The processes launch ranks, and Muster takes over each launch as a nested job.
    takes_over_launches: bool = False
    # The job's verdict, attempts and notices are those of its launches, and each launch restarts by itself.
    defers_to_launches: bool = False
    # Whether a lack of progress is a stall. With "timeout-only", the launches give the warnings themselves.
    hang_detection: Literal["full", "timeout-only", "off"] = "full"
    # The processes connect to each other, so a host that the others cannot reach is a fatal fault.
    needs_network: bool = True
    # Each host is told the addresses of all hosts.
    needs_all_addresses: bool = False
    # The job goes on while processes that were left in the background are training.
    waits_for_background: bool = False


RANKS = Supervision()
TASK = Supervision(
    takes_over_launches=True, hang_detection="timeout-only", needs_network=False, needs_all_addresses=True
)
COMMAND = Supervision(
    takes_over_launches=True, defers_to_launches=True, hang_detection="off", waits_for_background=True
)
