"""The systems that provide hosts. To add one, write a folder that implements `base.Scheduler`, and list it here."""

from muster.schedulers import kubernetes, sky, slurm
from muster.schedulers.base import Scheduler

# By the value of --on. Where one scheduler runs on top of another, the upper one comes first.
SCHEDULERS: dict[str, Scheduler] = {
    "sky": sky.SkyPilot(),
    "slurm": slurm.Slurm(),
    "kubernetes": kubernetes.Kubernetes(),
}
