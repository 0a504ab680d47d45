"""Builds the command that starts a job's container on this host, for Docker, Podman or Apptainer."""

import contextlib
import os
import pwd
import resource
import subprocess
from collections.abc import Callable

from muster import formatting, paths
from muster.agent.gpus import Hardware
from muster.agent.health.faults import find_faults
from muster.errors import MusterError, UsageError
from muster.job import devices, environment
from muster.job.model import Mount
from muster.job.plan import Assignment
from muster.protocol.hardware import HealthReport
from muster.system import processes

_TIMEOUT = 30.0
_HOME = "/tmp"
_INFINIBAND = "/dev/infiniband"
_AMD = ("/dev/kfd", "/dev/dri")

# Each row has a fragment of a runtime's error, what it means, and the hint.
_KNOWN_ERRORS = (
    ("could not select device driver", "cannot give a container GPUs", "install the NVIDIA Container Toolkit there"),
    ("unresolvable cdi", "cannot give a container GPUs", "run `nvidia-ctk cdi generate` there"),
    ("permission denied while trying to connect", "may not be used by you", "ask to be added to the `docker` group"),
    ("cannot connect to the docker daemon", "is not running", "start it, or name another with --container-runtime"),
    ("failed to connect to the docker api", "is not running", "start it, or name another with --container-runtime"),
)
_NO_PYTHON = ("executable file not found", "unable to start container process: exec", "needs python 3.10", "stat ")
_NO_IMAGE = ("unable to find image", "trying to pull", "image not known", "short-name", "invalid reference")
_NO_IMAGE_FILE = ("could not open image", "unable to handle", "failed to get checksum")


class HardwareError(Exception):
    """The host has a fatal hardware fault, so no container is started."""

    def __init__(self, report: HealthReport) -> None:
        super().__init__()
        self.report = report


class Runtime:
    """The container runtime of this host, set up for one job. Creating it raises `MusterError` if none can be used."""

    name: str

    def __init__(self, assignment: Assignment, own: dict[str, str], notify: Callable[[str], None]) -> None:
        job = assignment.job
        assert job.container
        self._job, self._shipments, self._image = job, assignment.shipments, job.container.image
        self._python = assignment.python
        self.env = environment.with_forwarded(assignment, own) | assignment.host.env
        self._is_rootless = False
        self._choose(job.container.runtime, notify)
        self._container = f"muster-{os.urandom(8).hex()}"
        self._mounts = self._check_mounts(job.container.mounts)
        self._visible_devices = job.env.get(devices.VISIBLE_DEVICES, self.env.get(devices.VISIBLE_DEVICES))
        self._nvidia = self._list_gpus(is_lenient=job.check == "never", notify=notify)
        self._env_inside, dropped = environment.into_container(self.env, self._mounts)
        if dropped:
            notify(f"not set in the container, since their paths are not mounted: {formatting.listing(dropped, 12)}")
        self.awaited = f"{self.name} to start the image {self._image}"
        if not self._is_apptainer and self._run("image", "inspect", "--", self._image).returncode:
            self.awaited = f"{self.name} to pull the image {self._image}"
            notify(f"pulling the image {self._image}")

    def _list_gpus(self, *, is_lenient: bool, notify: Callable[[str], None]) -> list[str]:
        """Return the UUIDs of the host's GPUs. The agent inside could not tell that a lost one was left out."""
        hardware = Hardware("", self.env)
        listing = hardware.listing
        if hardware.probe:
            hardware.probe.close()
        uuids = [gpu.uuid for gpu in listing.gpus]
        indexes = map(hardware.index_of, devices.visible(self._visible_devices, lambda: uuids))
        faults = find_faults(listing, None, {index: () for index in indexes if index is not None})
        fatal = () if self._visible_devices in ("", "-1") else tuple(f for f in faults if f.severity == "fatal")
        if fatal and not is_lenient:
            raise HardwareError(HealthReport(fatal, is_answer=False))
        for fault in fatal:
            notify(f"warning: {fault.sentence('this host')}")
        return uuids if any(uuids) else []

    @property
    def _has_no_home(self) -> bool:
        """Whether the container runs under the user's own id, for which the image has no account."""
        return not (self._is_apptainer or self._is_rootless or os.geteuid() == 0)

    @property
    def _is_apptainer(self) -> bool:
        return self.name in ("apptainer", "singularity")

    @property
    def _gpus(self) -> list[str]:
        """The job's GPUs, by UUID, because Slurm numbers only a job's own GPUs and the runtime's daemon numbers all."""
        visible = devices.visible(self._visible_devices, lambda: self._nvidia) if self._nvidia else []
        numbers = [devices.physical(entry, lambda: self._nvidia) for entry in visible]
        uuids = [self._nvidia[int(number)] if number.isdecimal() else number for number in numbers]
        return list(filter(None, uuids))

    def assignment_inside(self, assignment: Assignment) -> Assignment:
        """Return the assignment for the agent in the container, which inherits no environment variables from here."""
        env = dict(assignment.job.env)
        if self._visible_devices is not None:
            env[devices.VISIBLE_DEVICES] = ",".join(self._gpus) if self._nvidia else self._visible_devices
        return assignment._replace(
            job=assignment.job._replace(folder=self._job.folder, env=env),
            host=assignment.host._replace(local=False),
            forwarded=assignment.forwarded._replace(values=self._env_inside),
            shipments=(),
        )

    def command(self, arguments: list[str]) -> list[str]:
        """Return the command that runs the image's Python with these arguments.

        Environment variables follow on the stream, because `ps` would show them here.
        """
        mounts = [word for mount in self._mounts for word in ("--mount", _mount_option(mount))]
        if self._is_apptainer:
            gpus = []
            if self._gpus:
                gpus = ["--nv"]
            elif os.path.exists(_AMD[0]):
                gpus = ["--rocm"]
            image = self._image
            if "://" not in image:
                image = os.path.join(self._job.folder, image) if _is_apptainer_image(image) else f"docker://{image}"
            return [self.name, "exec", "--cleanenv", *gpus, *mounts, image, self._python, *arguments]
        options = ["--rm", "--interactive", f"--name={self._container}", "--label=muster", "--log-driver=none"]
        options += [
            "--network=host",
            "--ipc=host",
            "--uts=host",
            *self._user_options(),
            *self._device_options(),
            *mounts,
        ]
        return [self.name, "run", *options, f"--entrypoint={self._python}", self._image, *arguments]

    def remove(self) -> None:
        """Remove the container, even if it is still running."""
        if not self._is_apptainer:
            with contextlib.suppress(MusterError):
                at_once = ["--time=0"] if self.name == "podman" else []
                self._run("rm", "--force", *at_once, self._container)

    def explain(self, output: str) -> MusterError:
        """Return the error for a container that did not start, given the runtime's output."""
        lines = [
            line.strip() for line in formatting.printable(output).splitlines() if line.strip() and "--help" not in line
        ]
        evidence = "\n".join(formatting.shorten(line, 300) for line in lines[-2:])
        has = output.lower().__contains__
        for fragment, meaning, hint in _KNOWN_ERRORS:
            if has(fragment):
                return MusterError(f"{self.name} {meaning}", evidence=evidence, hint=hint)
        if any(map(has, _NO_PYTHON)) and (self._python in output or has("needs python")):
            text = f"the image {self._image} has no {self._python} of 3.10 or newer"
            return MusterError(text, evidence=evidence, hint="name the image's interpreter with --python")
        if any(map(has, _NO_IMAGE + _NO_IMAGE_FILE)) and not has("downloaded newer image"):
            text = f"{self.name} does not have the image {self._image}, and cannot pull it"
            return MusterError(text, evidence=evidence, hint="check its name, and build, load or pull it on each host")
        return MusterError(f"{self.name} could not start the image {self._image}", evidence=evidence)

    def _choose(self, wanted: str | None, notify: Callable[[str], None]) -> None:
        """Set `name` to the runtime that was asked for, or else to the first that works."""
        if wanted == "pyxis" or (not wanted and self._image.endswith(".sqsh")):
            hint = "start Muster itself from the batch script, without srun, on a Slurm cluster that has Pyxis"
            raise MusterError(f"the image {self._image} needs Pyxis, and srun did not start it here", hint=hint)
        apptainer = ("apptainer", "singularity")
        if wanted == "apptainer" or (not wanted and _is_apptainer_image(self._image)):
            names: tuple[str, ...] = apptainer
        else:
            names = (wanted,) if wanted else ("docker", "podman", *apptainer)
        failure = None
        for name in (name for name in names if processes.which(name, self.env)):
            self.name = name
            try:
                self._ask_runtime()
            except MusterError as error:
                failure = error
                continue
            if failure:
                notify(f"{failure.message}, so {self.name} runs the image")
            return
        text = f"no container runtime is on PATH: looked for {', '.join(names)}"
        raise failure or MusterError(text, hint="install one, or load its module")

    def _ask_runtime(self) -> None:
        """Find out whether the runtime is rootless. Raise `MusterError` if it is a Docker that cannot be used."""
        if self.name == "docker":
            info = self._run("info", "--format", "{{range .ServerErrors}}{{.}}{{else}}{{.SecurityOptions}}{{end}}")
            if not info.returncode and "connect" not in info.stdout.lower():
                self._is_rootless = "rootless" in info.stdout
                return
            # Podman's `docker` script has none of those fields, and Docker does not have this one.
            has_podman = processes.which("podman", self.env)
            if not has_podman or self._run("info", "--format", "{{.Host.BuildahVersion}}").returncode:
                raise self.explain(info.stdout)
            self.name = "podman"
        self._is_rootless = self.name == "podman" and os.geteuid() != 0

    def _check_mounts(self, asked: tuple[Mount, ...]) -> list[Mount]:
        folder = self._job.folder
        if not os.path.isdir(folder):
            hint = "ship it with --sync, or start from a directory that the hosts share"
            raise MusterError(f"there is no directory {folder} to mount in the container", hint=hint)
        targets = (paths.in_home(each.target) for each in self._shipments)
        own = [folder, *(path for path in targets if os.path.isabs(path) and os.path.exists(path))]
        for mount in asked:
            if not os.path.exists(mount.source):  # Docker would create it, owned by root.
                raise UsageError(f"--mount names {mount.source}, which does not exist", hint="make it on every host")
        mounts = [*(Mount(path, path) for path in own if path != "/"), *environment.hub_mounts(self.env, asked)]
        if self._has_no_home and "HF_HOME" not in self.env and os.path.isdir(hub := _default_hub_folder(self.env)):
            mounts.append(Mount(hub, f"{_HOME}/huggingface"))
        by_target = {mount.target: mount for mount in [*mounts, *asked]}
        return [by_target[target] for target in sorted(by_target)]

    def _user_options(self) -> list[str]:
        """Return the options under which files are written as the user. With a rootless runtime, that is its root."""
        if not self._has_no_home:
            # A user namespace has none of the user's other groups, through which project folders are often shared.
            has_groups = self.name == "podman" and self._is_rootless and set(os.getgroups()) - {os.getegid()}
            return ["--user=0:0", *(["--group-add=keep-groups"] if has_groups else [])]
        name = os.environ.get("USER", "user")
        with contextlib.suppress(KeyError):
            name = pwd.getpwuid(os.geteuid()).pw_name
        # The image has no account with that id, and libraries ask for a name and a home.
        options = [f"--user={os.geteuid()}:{os.getegid()}", f"--env=USER={name}", f"--env=HOME={_HOME}"]
        # The Hub's login and cache are mounted directly in it. Docker would give a `.cache` above them to root.
        options.append(f"--env=XDG_CACHE_HOME={_HOME}")
        return options + [f"--group-add={group}" for group in os.getgroups()]

    def _device_options(self) -> list[str]:
        amd = _AMD if os.path.exists(_AMD[0]) else ()
        found = [path for path in (_INFINIBAND, *amd) if os.path.exists(path)]
        options = [f"--device={path}" for path in found]
        if not self._gpus:  # An image may ask for all GPUs, and NVIDIA's runtime would grant that.
            options.append("--env=NVIDIA_VISIBLE_DEVICES=void")
        elif self.name == "docker":
            options.append(f'--gpus="device={",".join(self._gpus)}"')
        else:
            options += [f"--device=nvidia.com/gpu={gpu}" for gpu in self._gpus]
        # RDMA and NCCL pin memory. Only a daemon that is root can go above the user's own limit.
        unlimited = (found or self._gpus) and not self._is_rootless
        limit = -1 if unlimited else resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
        return [*options, f"--ulimit=memlock={limit}:{limit}"]

    def _run(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [self.name, *arguments],
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            text = f"`{self.name} {arguments[0]}` gave no answer in {formatting.duration(_TIMEOUT)}"
            raise MusterError(text, hint="run that command on the host, to see why it hangs") from None


def _default_hub_folder(env: dict[str, str]) -> str:
    return os.path.join(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface")


def _is_apptainer_image(image: str) -> bool:
    return "://" in image or image.endswith(".sif") or image.startswith(("/", "./", "../"))


def _mount_option(mount: Mount) -> str:
    """Return the value of `--mount`, which all three runtimes read as a row of CSV."""
    fields = ["type=bind", f"source={mount.source}", f"target={mount.target}"]
    if mount.read_only:
        fields.append("readonly")
    return ",".join(
        '"' + field.replace('"', '""') + '"' if {",", '"', "\n"} & set(field) else field for field in fields
    )
