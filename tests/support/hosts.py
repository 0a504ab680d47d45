"""Real hosts, with real sshd, in network namespaces that have no route out."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.needs import require_marker

SCRIPT = Path(__file__).parent / "rig" / "hosts.sh"


class Rig:
    """Hosts n1, n2, ... at 10.77.0.1, ... They share the disk, but for /mnt/local, /run and /dev/shm."""

    def __init__(self, count):
        require_marker("root")
        self.path = Path(tempfile.mkdtemp(prefix="muster-rig-"))
        self.do("up", str(count))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.do("down")

    def do(self, *words):
        """`cut HOST`, `mend HOST` or `off HOST`."""
        subprocess.run(["env", f"RIG_DIR={self.path}", SCRIPT, *words], check=True, timeout=200)

    def start_slurm(self):
        """Its controller is on n1, and each host has 4 cores and 2 GPUs that are null devices."""
        self._start("slurm")
        return self

    @contextlib.contextmanager
    def without_names(self):
        """Meanwhile no host can look up another's name, as on cloud nodes, which Slurm reaches by their NodeAddr."""
        files = {path: path.read_text() for path in self.path.glob("n*/hosts")}
        for path, text in files.items():
            path.write_text("".join(line for line in text.splitlines(True) if line.startswith("127.")))
        try:
            yield
        finally:
            for path, text in files.items():
                path.write_text(text)

    def start_docker(self, *hosts):
        """Each has the image `rig`, which is busybox."""
        self._start("docker", *hosts)
        return self

    def make_image(self):
        """Leaves that image in the rig's folder, as `image` and `image.tar`."""
        subprocess.run(["env", f"RIG_DIR={self.path}", SCRIPT.with_name("docker.sh"), "image"], check=True, timeout=60)

    def _start(self, name, *hosts):
        require_marker(name)
        script = f"{name}.sh"
        subprocess.run(["env", f"RIG_DIR={self.path}", SCRIPT.with_name(script), "up", *hosts], check=True, timeout=200)

    def ask(self, host, *argv):
        """What the command prints there."""
        return subprocess.check_output([*self.on(host), *argv], text=True, timeout=60, cwd="/").strip()

    def on(self, host):
        """Goes in front of a command, to run it there. Signal its process group: the prefix passes nothing on."""
        return ["env", f"RIG_DIR={self.path}", str(SCRIPT), "on", host]

    def local(self, host):
        """That host's /mnt/local, as seen from outside."""
        return self.path / host / "mnt" / "local"

    def shell(self, host, script):
        subprocess.run([*self.on(host), "sh", "-ec", script], check=True, timeout=60, cwd="/")

    def own_home(self, host):
        """Gives the host a home folder that no other has, and returns it as seen from outside."""
        home = self.local(host) / "home"
        (home / ".ssh").mkdir(parents=True, mode=0o700)
        self.move_home(host, "/mnt/local/home")
        return home

    def move_home(self, host, home):
        # ssh and sshd look in the password file, and not at $HOME.
        others = [line for line in Path("/etc/passwd").read_text().splitlines(True) if not line.startswith("root:")]
        (self.local(host) / "passwd").write_text("".join([f"root:x:0:0::{home}:/bin/bash\n", *others]))
        self.shell(host, "mount --bind /mnt/local/passwd /etc/passwd")

    def named(self, host, name):
        return [process for process in self.processes(host) if process.info["name"] == name]

    def processes(self, *hosts):
        """What runs on those hosts besides init and sshd, with the ids that they have out here, and an `info`."""
        inits = {int((self.path / host / "init").read_text().split()[0]) for host in hosts}
        spaces = {os.readlink(f"/proc/{pid}/ns/pid") for pid in inits}
        found = []
        for process in psutil.process_iter(["name", "cmdline"]):
            with contextlib.suppress(psutil.Error, OSError):
                inside = os.readlink(f"/proc/{process.pid}/ns/pid") in spaces and process.pid not in inits
                if inside and not process.name().startswith("sshd") and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def muster_on(ws, rig, *args, host="n1", code=0, **options):
    """As `Workspace.muster`, on a test host."""
    result = ws.run(*rig.on(host), "muster", *args, **options)
    assert code in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result
