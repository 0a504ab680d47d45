"""Real hosts, with real sshd, in network namespaces that have no route out."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "rig" / "hosts.sh"


class Rig:
    """Hosts n1, n2, ... at 10.77.0.1, ... They share the disk, but for /mnt/local, /run and /dev/shm."""

    def __init__(self, count):
        if os.geteuid() != 0 or not shutil.which("ip") or not os.path.exists("/usr/sbin/sshd"):
            pytest.skip("needs root, iproute2 and openssh-server")
        self.path = Path(tempfile.mkdtemp(prefix="muster-rig-"))
        self.do("up", str(count))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.do("down")

    def do(self, *words):
        """`cut HOST`, `mend HOST` or `off HOST`."""
        subprocess.run(["env", f"RIG_DIR={self.path}", SCRIPT, *words], check=True, timeout=200)

    def on(self, host):
        """Goes in front of a command, to run it there. Signal its process group: the prefix passes nothing on."""
        return ["env", f"RIG_DIR={self.path}", str(SCRIPT), "on", host]

    def local(self, host):
        """That host's /mnt/local, as seen from outside."""
        return self.path / host / "mnt" / "local"
