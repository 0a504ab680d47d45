"""Real Podman and Apptainer, as an ordinary user with no daemon, on a test host."""

import contextlib
import json
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.harness import ROOT, Live, wait_until
from tests.support.hosts import Rig

pytestmark = pytest.mark.slow

APPTAINER = ROOT / ".venv" / "apptainer"
HOME = "/mnt/local/home"
# The image is busybox, and borrows Debian's Python, since this one may be in root's home.
PYTHON = "/usr/bin/python3"
BORROWED = ("--python", PYTHON, *(f"--mount={path}:{path}:ro" for path in ("/lib", "/usr/lib", PYTHON)))
PODMANS_OWN = ("podman pause", "catatonit")  # it keeps one idle process for each user
PODMAN_SETTINGS = {
    "storage.conf": '[storage]\ndriver = "vfs"\n[storage.options.vfs]\nignore_chown_errors = "true"\n',
    "containers.conf": '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n',
}
# Podman's --ipc=host needs the /dev/mqueue that systemd makes on a usual host. The machine's own /dev stays as it is.
OWN_DEV = """
    mkdir /run/dev && mount -t tmpfs -o mode=755 tmpfs /run/dev && cd /run/dev
    for name in null zero full random urandom tty ptmx; do touch $name && mount --bind /dev/$name $name; done
    for name in pts shm; do mkdir $name && mount --bind /dev/$name $name; done
    cp -P /dev/fd /dev/std* . && mkdir mqueue && mount -t mqueue mqueue mqueue
    mount --rbind /run/dev /dev
"""
SEES = """
import json, os, socket, muster
seen = dict(inside=not os.path.exists("/usr/bin/dockerd"), attempt=muster.attempt(), folder=os.getcwd())
seen |= dict(host=socket.gethostname(), network="eth0" in dict(socket.if_nameindex()).values())
seen |= dict(nccl=os.environ["NCCL_DEBUG"], data=os.listdir("/data"), writable=os.access("/data", os.W_OK))
seen |= dict(shm=os.statvfs("/dev/shm").f_blocks * 4096 > 1 << 30)
json.dump(seen, open(f"seen{os.environ['RANK']}", "w"))
"""
STUBBORN = "import signal, time\nsignal.signal(15, signal.SIG_IGN)\nopen('ready', 'w')\ntime.sleep(600)"


class User:
    """`nobody`, with a home on n1 that holds Muster and the images."""

    def __init__(self, rig):
        self.rig, self.home = rig, rig.local("n1") / "home"
        shutil.copytree(ROOT / "src", self.home / "src")
        for name, text in PODMAN_SETTINGS.items():
            (self.home / ".config/containers").mkdir(parents=True, exist_ok=True)
            (self.home / ".config/containers" / name).write_text(text)
        for folder in ("work", "a b/file", "run"):
            (self.home / folder).mkdir(parents=True, mode=0o700)
        rig.make_image()
        shutil.copy(rig.path / "image.tar", self.home)
        shutil.copytree(rig.path / "image", self.home / "image", symlinks=True)
        subprocess.run(["chown", "-R", "nobody:nogroup", self.home], check=True)
        variables = [f"HOME={HOME}", f"XDG_RUNTIME_DIR={HOME}/run", f"PYTHONPATH={HOME}/src", "NCCL_DEBUG=INFO"]
        # An ordinary user may not be allowed to mount a .sif here, so it is unpacked.
        variables += [f"PATH={APPTAINER}/bin:/usr/bin:/usr/sbin", "APPTAINER_UNSQUASH=1"]
        self.prefix = [*rig.on("n1"), "setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        self.prefix += ["env", "-i", "-C", f"{HOME}/work", *variables]

    def run(self, *argv, code=0):
        result = subprocess.run([*self.prefix, *argv], cwd="/", capture_output=True, text=True, timeout=200)
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def muster(self, *args, **options):
        return self.run(PYTHON, "-m", "muster", *args, **options)

    def write(self, text):
        (self.home / "work/train.py").write_text(text)

    def jobs_processes(self):
        return [each for each in self.rig.processes("n1") if each.info["name"] not in PODMANS_OWN]


@pytest.fixture(scope="module")
def user(needs_root):
    if not (shutil.which("podman") and APPTAINER.exists() and Path(PYTHON).exists()):
        pytest.skip("needs Debian's podman and python3, and `make .venv/.apptainer`")
    with Rig(1) as rig:
        rig.shell("n1", OWN_DEV)
        user = User(rig)
        user.run("podman", "import", "../image.tar", "localhost/rig")
        user.run("apptainer", "build", "../image.sif", "../image")
        yield user


@pytest.fixture(params=["podman", "apptainer", "sif"])
def image(request, user):
    named = {"podman": "localhost/rig", "apptainer": "../image", "sif": "../image.sif"}[request.param]
    yield ["--image", named, *["--container-runtime=podman"] * (request.param == "podman"), *BORROWED]
    for path in (user.home / "work").iterdir():
        path.unlink()
    wait_until(lambda: not user.jobs_processes())
    assert not user.run("podman", "ps", "--all", "--quiet").stdout


def test_ranks_run_in_the_image_and_the_user_owns_what_they_write(user, image):
    user.write(SEES)
    user.muster("run", "-n", "2", *image, f"--mount={HOME}/a b:/data:ro", "train.py")
    assert (user.home / "work/seen1").owner() == "nobody"
    assert json.loads((user.home / "work/seen1").read_text()) == {
        "inside": True, "attempt": 1, "folder": f"{HOME}/work", "host": "n1", "network": True,
        "nccl": "INFO", "data": ["file"], "writable": False, "shm": True,
    }  # fmt: skip


def test_a_failure_inside_has_its_verdict(user, image):
    user.write("import os, time\n1 / 0 if os.environ['RANK'] == '1' else time.sleep(600)")
    assert "rank 1 on n1 raised ZeroDivisionError" in user.muster("run", "-n", "2", *image, "train.py", code=1).stderr


def test_an_image_without_that_python_is_a_finding(user, image):
    user.write("")
    said = user.muster("run", *image, "--python", "/bin/python9", "train.py", code=1).stderr
    assert "has no /bin/python9 of 3.10 or newer" in said


@pytest.mark.parametrize("victim", ["muster", "all of Muster's"])
def test_nothing_outlives_sigkill(ws, user, image, victim):
    user.write(STUBBORN)
    job = Live(ws, *user.prefix, PYTHON, "-m", "muster", "run", "--shutdown-timeout", "0.2", *image, "train.py")
    wait_until((user.home / "work/ready").exists)
    ours = [each for each in user.jobs_processes() if each.info["cmdline"][:3] == [PYTHON, "-m", "muster"]]
    assert len(ours) > 2
    chosen = [min(ours, key=lambda each: len(each.parents()))] if victim == "muster" else ours
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in chosen:
            with contextlib.suppress(psutil.NoSuchProcess):  # the run's writer dies with the coordinator
                process.send_signal(number)
    job.process.send_signal(signal.SIGCONT)
    job.process.communicate(timeout=60)
    wait_until(lambda: not user.jobs_processes())


@pytest.mark.parametrize(("name", "runtime"), [("localhost:1/none", "podman"), ("none.sif", "apptainer")])
def test_a_missing_image_is_a_finding(user, name, runtime):
    user.write("")
    said = user.muster("run", "--image", name, "--container-runtime", runtime, "train.py", code=1).stderr
    assert f"{runtime} does not have the image {name}" in said


@pytest.mark.parametrize(
    ("docker", "notice"),
    [('exec podman "$@"', ""), ("echo Cannot connect to the Docker daemon; exit 1", "so podman runs the image")],
)
def test_podman_runs_the_image_where_docker_is_its_script_or_does_not_work(user, docker, notice):
    (user.home / "bin").mkdir(exist_ok=True)
    (user.home / "bin/docker").write_text(f"#!/bin/sh\n{docker}\n")
    (user.home / "bin/docker").chmod(0o755)
    user.write("print('ran')")
    command = PYTHON, "-m", "muster", "run", "--image", "localhost/rig", *BORROWED, "train.py"
    result = user.run("env", f"PATH={HOME}/bin:/usr/bin:/usr/sbin", *command)
    assert result.stdout == "ran\n"
    assert notice in result.stderr


def test_rootless_podman_is_asked_to_keep_the_users_groups(user):
    """Only crun honours that, and the rig's Podman uses runc."""
    user.write("import time\ntime.sleep(1)")
    prefix = ["--groups=users" if word == "--clear-groups" else word for word in user.prefix]
    flags = "--image", "localhost/rig", "--container-runtime=podman", *BORROWED
    with subprocess.Popen([*prefix, PYTHON, "-m", "muster", "run", *flags, "train.py"], cwd="/") as job:
        wait_until(lambda: any("--group-add=keep-groups" in each.info["cmdline"] for each in user.jobs_processes()))
    assert job.returncode == 0
