"""The command that starts a job's container on this host: Docker, Podman or Apptainer."""

import contextlib
import os
import pwd
import resource
import subprocess
from collections.abc import Callable

from muster import formatting, paths
from muster.agent.gpus import Hardware
from muster.errors import MusterError, UsageError
from muster.job import devices, environment
from muster.job.model import Mount
from muster.job.plan import Assignment
from muster.system import processes

_PATIENCE = 30.0
_INFINIBAND = "/dev/infiniband"
_AMD = ("/dev/kfd", "/dev/dri")

# A piece of a runtime's error, what it means, and the next step.
_FAULTS = (
    ("could not select device driver", "cannot give a container GPUs", "install the NVIDIA Container Toolkit there"),
    ("unresolvable cdi", "cannot give a container GPUs", "run `nvidia-ctk cdi generate` there"),
    ("permission denied while trying to connect", "may not be used by you", "ask to be added to the `docker` group"),
    ("cannot connect to the docker daemon", "is not running", "start it, or name another with --container-runtime"),
    ("failed to connect to the docker api", "is not running", "start it, or name another with --container-runtime"),
)
_NO_PYTHON = ("executable file not found", "unable to start container process: exec", "needs python 3.10", "stat ")
_NO_IMAGE = ("unable to find image", "trying to pull", "image not known", "short-name", "invalid reference")
_NO_IMAGE_FILE = ("could not open image", "unable to handle", "failed to get checksum")


class Runtime:
    """Raises `MusterError` if no container can start here."""

    def __init__(self, assignment: Assignment, own: dict[str, str], notify: Callable[[str], None]) -> None:
        job = assignment.job
        assert job.container
        self._job, self._shipments, self._image = job, assignment.shipments, job.container.image
        self._python = assignment.python
        self.env = environment.with_forwarded(assignment, own) | assignment.host.env
        self.name = self._choose(job.container.runtime)
        self._container = f"muster-{os.urandom(8).hex()}"
        self._mounts = self._check_mounts(job.container.mounts)
        self._mask = job.env.get(devices.MASK, self.env.get(devices.MASK))
        self._nvidia = [gpu for gpu in Hardware("", self.env).nvidia_gpus if gpu]
        self._carried, dropped = environment.into_container(self.env, self._mounts)
        if dropped:
            notify(f"not set in the container, since their paths are not mounted: {formatting.listing(dropped, 12)}")
        self._is_rootless = self.name == "podman" and os.geteuid() != 0
        if self.name == "docker":
            info = self._ask("info", "--format", "{{range .ServerErrors}}{{.}}{{else}}{{.SecurityOptions}}{{end}}")
            if info.returncode or "connect" in info.stdout.lower():
                raise self.explain(info.stdout)
            self._is_rootless = "rootless" in info.stdout
        self.awaited = f"{self.name} to start the image {self._image}"
        if not self._is_apptainer and self._ask("image", "inspect", "--", self._image).returncode:
            self.awaited = f"{self.name} to pull the image {self._image}"
            notify(f"pulling the image {self._image}")

    @property
    def _is_apptainer(self) -> bool:
        return self.name in ("apptainer", "singularity")

    @property
    def _gpus(self) -> list[str]:
        """The allotted ones, by UUID: Slurm numbers only a job's own GPUs, and the runtime's daemon numbers all."""
        visible = devices.visible(self._mask, lambda: self._nvidia) if self._nvidia else []
        numbers = [devices.physical(entry, lambda: self._nvidia) for entry in visible]
        return [self._nvidia[int(number)] if number.isdecimal() else number for number in numbers]

    def assignment_inside(self, assignment: Assignment) -> Assignment:
        """Return the assignment for the agent in the container, which inherits no environment variables from here."""
        env = dict(assignment.job.env)
        if self._mask is not None:
            env[devices.MASK] = ",".join(self._gpus) if self._nvidia else self._mask
        return assignment._replace(
            job=assignment.job._replace(folder=self._job.folder, env=env),
            host=assignment.host._replace(local=False),
            forwarded=assignment.forwarded._replace(values=self._carried),
            shipments=(),
        )

    def command(self, arguments: list[str]) -> list[str]:
        """Runs the image's Python. Variables are not here, where `ps` would show them: they follow on the stream."""
        mounts = [word for mount in self._mounts for word in ("--mount", _mount_option(mount))]
        if self._is_apptainer:
            gpus = ["--nv"] if self._gpus else ["--rocm"] * os.path.exists(_AMD[0])
            image = self._image
            if "://" not in image:
                image = os.path.join(self._job.folder, image) if _is_apptainers(image) else f"docker://{image}"
            return [self.name, "exec", "--cleanenv", *gpus, *mounts, image, self._python, *arguments]
        options = ["--rm", "--interactive", f"--name={self._container}", "--label=muster", "--log-driver=none"]
        options += ["--network=host", "--ipc=host", "--uts=host", *self._owner(), *self._devices(), *mounts]
        return [self.name, "run", *options, f"--entrypoint={self._python}", self._image, *arguments]

    def remove(self) -> None:
        if not self._is_apptainer:
            with contextlib.suppress(MusterError):
                self._ask("rm", "--force", *["--time=0"] * (self.name == "podman"), self._container)

    def explain(self, said: str) -> MusterError:
        lines = [
            line.strip() for line in formatting.printable(said).splitlines() if line.strip() and "--help" not in line
        ]
        evidence = "\n".join(formatting.shorten(line, 300) for line in lines[-2:])
        has = said.lower().__contains__
        for piece, meaning, hint in _FAULTS:
            if has(piece):
                return MusterError(f"{self.name} {meaning}", evidence=evidence, hint=hint)
        if any(map(has, _NO_PYTHON)) and (self._python in said or has("needs python")):
            text = f"the image {self._image} has no {self._python} of 3.10 or newer"
            return MusterError(text, evidence=evidence, hint="name the image's interpreter with --python")
        if any(map(has, _NO_IMAGE + _NO_IMAGE_FILE)) and not has("downloaded newer image"):
            text = f"{self.name} does not have the image {self._image}, and cannot pull it"
            return MusterError(text, evidence=evidence, hint="check its name, and build, load or pull it on each host")
        return MusterError(f"{self.name} could not start the image {self._image}", evidence=evidence)

    def _choose(self, wanted: str | None) -> str:
        apptainer = ("apptainer", "singularity")
        if wanted == "apptainer" or (not wanted and _is_apptainers(self._image)):
            names: tuple[str, ...] = apptainer
        else:
            names = (wanted,) if wanted else ("docker", "podman", *apptainer)
        for name in names:
            if processes.which(name, self.env):
                return name
        raise MusterError(
            f"no container runtime is on PATH: looked for {', '.join(names)}", hint="install one, or load its module"
        )

    def _check_mounts(self, asked: tuple[Mount, ...]) -> list[Mount]:
        folder = self._job.folder
        if not os.path.isdir(folder):
            hint = "ship it with --sync, or start from a folder that the hosts share"
            raise MusterError(f"there is no folder {folder} to mount in the container", hint=hint)
        targets = (paths.in_home(each.target) for each in self._shipments)
        own = [folder, *(path for path in targets if os.path.isabs(path) and os.path.exists(path))]
        for mount in asked:
            if not os.path.exists(mount.source):  # Docker would make it, as root
                raise UsageError(f"--mount names {mount.source}, which does not exist", hint="make it on every host")
        by_target = {mount.target: mount for mount in [*(Mount(path, path) for path in own if path != "/"), *asked]}
        return [by_target[target] for target in sorted(by_target)]

    def _owner(self) -> list[str]:
        """Files are written as the user. Without a daemon that is root, the container's root is the user."""
        if self._is_rootless or os.geteuid() == 0:
            return ["--user=0:0"]
        name = os.environ.get("USER", "user")
        with contextlib.suppress(KeyError):
            name = pwd.getpwuid(os.geteuid()).pw_name
        # The image has no account with that id, and libraries ask for a name and a home.
        options = [f"--user={os.geteuid()}:{os.getegid()}", f"--env=USER={name}", "--env=HOME=/tmp"]
        return options + [f"--group-add={group}" for group in os.getgroups()]

    def _devices(self) -> list[str]:
        found = [path for path in (_INFINIBAND, *_AMD * os.path.exists(_AMD[0])) if os.path.exists(path)]
        options = [f"--device={path}" for path in found]
        if not self._gpus:  # an image may ask for all of them, which NVIDIA's runtime would grant
            options.append("--env=NVIDIA_VISIBLE_DEVICES=void")
        elif self.name == "docker":
            options.append(f'--gpus="device={",".join(self._gpus)}"')
        else:
            options += [f"--device=nvidia.com/gpu={gpu}" for gpu in self._gpus]
        # RDMA and NCCL pin memory. Only a daemon that is root can go above the user's own limit.
        unlimited = (found or self._gpus) and not self._is_rootless
        limit = -1 if unlimited else resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        return [*options, f"--ulimit=memlock={limit}:{limit}"]

    def _ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.name, *arguments],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=_PATIENCE,
            )
        except subprocess.TimeoutExpired:
            text = f"`{self.name} {arguments[0]}` gave no answer in {formatting.duration(_PATIENCE)}"
            raise MusterError(text, hint="see whether it works by hand there") from None


def _is_apptainers(image: str) -> bool:
    return "://" in image or image.endswith(".sif") or image.startswith(("/", "./", "../"))


def _mount_option(mount: Mount) -> str:
    """All three runtimes read this as a row of CSV."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}", *["readonly"] * mount.read_only]
    return ",".join(
        '"' + field.replace('"', '""') + '"' if {",", '"', "\n"} & set(field) else field for field in fields
    )
