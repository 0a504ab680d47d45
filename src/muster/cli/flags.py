"""Muster's own flags, which every launch command takes."""

from typing import Any

from muster.cli.parser import LaunchParser, duration, host_range, seconds, whole
from muster.job import hostfile
from muster.job.model import HANG_WARN, HOST_TIMEOUT
from muster.schedulers import SCHEDULERS
from muster.schedulers.base import Flag


def add_own_flags(parser: LaunchParser) -> None:
    """Add each of Muster's flags that the original launcher has not defined in its own way."""

    def flag(name: str, help: str, metavar: str | None = None, **options: Any) -> None:
        if not parser.has(name):
            parser.flag(name, help=help, **(options | {"metavar": metavar} if metavar else options))

    def switch(name: str, help: str) -> None:
        flag(name, help, action="store_true")

    def repeated(name: str, help: str, metavar: str) -> None:
        flag(name, help, metavar, action="append", default=[])

    parser.section("where to run")
    ranks = whole(1, hostfile.MAX_SLOTS)
    flag("-n", "the number of ranks on each host", "N", dest="ranks", type=ranks)
    flag("--hosts", "the hosts to run on; each may have a number of ranks, as in localhost:4", "A,B")
    flag("--hostfile", "a file of hosts, with lines such as `localhost slots=4`", "FILE")
    flag("--include", "use only these hosts and physical GPU ids", "HOST:0,1", default="")
    flag("--exclude", "leave out these hosts or physical GPU ids", "HOST:0,1", default="")
    flag("--nnodes", "how many hosts to use; with MIN, the job may go on with that few", "[MIN:]MAX", type=host_range)

    parser.section("what the ranks get")
    repeated("--python", "the ranks' interpreter, on every host or on one", "[HOST=]PATH")
    repeated("--env", "set an environment variable, or forward this shell's value of it", "KEY[=VALUE]")
    switch("--sync", "copy the working directory to the hosts that do not share it")
    switch("--megatron-helpers", "provide Megatron's C++ dataset helper, so that no compiler is needed")
    text = "do not read steps and losses from optimizers and trainers, nor have a trainer save on a stop"
    switch("--no-auto-progress", text)
    flag("--image", "run in a container of this image, which needs only Python")
    repeated("--mount", "make a path of the host visible in the container", "SOURCE:TARGET[:ro]")
    runtimes = ["docker", "podman", "apptainer", "pyxis"]
    text = "pyxis (under Slurm), docker, podman or apptainer (default: the first that works)"
    flag("--container-runtime", text, "NAME", choices=runtimes)

    parser.section("starting")
    switch("--cold", "turn off warm start, so that each rank imports its own libraries")
    text = "keep the libraries imported for the next launch, as in 30m"
    flag("--keep-warm", text, "DURATION", type=duration, default=0.0)
    switch("--no-check", "skip the preflight checks")
    switch("--no-record", "do not record the command, code, packages and environment variables in the run")
    switch("--no-defaults", "ignore [tool.muster] in pyproject.toml")
    flag("--name", "the run's name (default: the script's)")
    switch("--detach", "return once the job has started, and leave it running")

    parser.section("failures and stopping")
    flag("--max-restarts", "how often to start all ranks again after a failure", "N", type=whole(0))
    flag("--spares", "keep the last N hosts ready to replace hosts that fail", "N", type=whole(0), default=0)
    text = "report a job that has made no progress for this long (default: 60)"
    flag("--hang-warn", text, "SECONDS", type=seconds, default=HANG_WARN)
    text = "end an attempt that has made no progress for this long (default: never)"
    flag("--hang-timeout", text, "SECONDS", type=seconds)
    switch("--fail-on-nan", "end the job when a rank's loss is NaN or infinite")
    flag("--shutdown-timeout", "how long ranks have to exit before they are killed", "SECONDS", type=seconds)
    text = "count a host as lost after it has been silent for this long (default: 20)"
    flag("--host-timeout", text, "SECONDS", type=seconds, default=HOST_TIMEOUT)
    flag("--notify", "run this shell command at the end and on a stall, with the verdict's JSON on stdin", "COMMAND")

    parser.section("submitting to a scheduler")
    flag("--on", "submit the job to this scheduler", choices=sorted(SCHEDULERS, reverse=True))
    switch("--dry-run", "print what would be submitted, and submit nothing")
    flag("--gpus", "the GPUs to ask for on each host", "[TYPE:]N")
    for name in sorted(SCHEDULERS, reverse=True):
        parser.section(f"{SCHEDULERS[name].title} (--on {name})")
        for each in SCHEDULERS[name].flags:
            flag(each.name, each.help, each.metavar, **_argparse_options(each))


def _argparse_options(flag: Flag) -> dict[str, Any]:
    by_kind: dict[str, dict[str, Any]] = {
        "text": {},
        "count": {"type": whole(0), "default": flag.default},
        "seconds": {"type": seconds, "default": flag.default},
        "switch": {"action": "store_true"},
        "options": {"action": "append", "default": [], "value_may_be_a_flag": True},
    }
    return by_kind[flag.kind]
