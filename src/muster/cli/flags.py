"""Muster's own flags, which every launch command takes."""

from muster.cli.parser import LaunchParser, duration, host_range, seconds, whole
from muster.job import hostfile
from muster.job.model import HANG_WARN, HOST_TIMEOUT


def add_own_flags(parser: LaunchParser) -> None:
    """Those that the dialect has not defined in its own way."""

    def flag(name: str, **options: object) -> None:
        if not parser.has(name):
            parser.flag(name, original=False, **options)

    flag("-n", dest="ranks", type=whole(1, hostfile.MAX_SLOTS), metavar="N", help="ranks per host")
    flag("--hosts", metavar="A,B", help="where to run; each may have a count, as in localhost:4")
    flag("--hostfile", metavar="FILE", help="the same, from a file with lines such as `localhost slots=4`")
    flag("--include", default="", metavar="HOST:0,1", help="use only these hosts and physical devices")
    flag("--exclude", default="", metavar="HOST:0,1", help="leave out these hosts or physical devices")
    flag("--python", action="append", default=[], metavar="[HOST=]PATH", help="the ranks' interpreter")
    flag("--sync", action="store_true", help="ship this folder to hosts that do not share it")
    flag("--env", action="append", default=[], metavar="KEY[=VALUE]", help="set a variable, or carry this shell's")
    flag("--cold", action="store_true", help="no warm start: each rank imports its own libraries")
    flag("--keep-warm", type=duration, default=0.0, metavar="DURATION", help="keep the libraries loaded, as in 30m")
    flag("--megatron-helpers", action="store_true", help="serve Megatron's dataset helper, with no compiler")
    flag("--max-restarts", type=whole(0), metavar="N", help="start all ranks again after a failure")
    flag("--spares", type=whole(0), default=0, metavar="N", help="keep the last N hosts warm, to replace others")
    flag("--nnodes", type=host_range, metavar="MIN:MAX", help="how many of the hosts to use, and how few will do")
    flag("--hang-warn", type=seconds, default=HANG_WARN, metavar="SECONDS", help="report a stall this long (60)")
    flag("--hang-timeout", type=seconds, metavar="SECONDS", help="end an attempt stalled so long (never)")
    flag("--shutdown-timeout", type=seconds, metavar="SECONDS", help="the grace between stopping and killing ranks")
    flag("--no-check", action="store_true", help="no preflight")
    flag(
        "--host-timeout",
        type=seconds,
        default=HOST_TIMEOUT,
        metavar="SECONDS",
        help="how long a host may be silent (20)",
    )
    flag("--name", help="name the run")
    flag("--detach", action="store_true", help="return once the job has started, and leave it running")
    flag("--notify", metavar="COMMAND", help="run this with the verdict's JSON as input, at the end or on a stall")
    flag("--image", help="run in a container of this image, which needs only Python")
    flag("--mount", action="append", default=[], metavar="SOURCE:TARGET[:ro]", help="show a path in the container")
    flag("--container-runtime", choices=["docker", "podman", "apptainer"], metavar="NAME", help="(the first found)")
    flag("--on", choices=["slurm", "sky"], help="submit the job to Slurm, or to a cloud through SkyPilot")
    flag("--dry-run", action="store_true", help="with --on: print what would be submitted")
    flag("--gpus", metavar="[TYPE:]N", help="with --on: GPUs on each host")
    flag("--partition", metavar="NAME", help="Slurm: the partition")
    flag("--account", metavar="NAME", help="Slurm: the account")
    flag("--time", metavar="LIMIT", help="Slurm: the time limit, as sbatch takes it")
    flag("--sbatch", action="append", default=[], metavar="OPTION", help="Slurm: any other, as in --sbatch=--mem=64G")
    flag("--max-requeues", type=whole(0), default=10, metavar="N", help="Slurm: how often the job may requeue (10)")
    flag("--save-ahead", type=seconds, metavar="SECONDS", help="Slurm: ask for a save this long before the limit (300)")
    flag("--cluster", metavar="NAME", help="SkyPilot: the cluster to make or reuse")
    flag("--cloud", metavar="NAME[/REGION]", help="SkyPilot: where")
    flag("--spot", action="store_true", help="SkyPilot: use spot machines")
    flag("--idle-minutes", type=whole(0), metavar="N", help="SkyPilot: stop the machines after this long idle")
    flag("--down", action="store_true", help="SkyPilot: end the machines when the job ends, however it does")
