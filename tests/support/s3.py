"""A real S3 server on a test host. Clients run only on the test hosts, which have no route out."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hosts import SCRIPT

BIN = Path(sys.prefix, "s3", "bin")  # The Makefile installs SeaweedFS and rclone there.


class S3:
    """Its bucket is `rig`. Give a command its `env`."""

    def __init__(self, rig, host="n2"):
        if not (BIN / "weed").exists():
            pytest.skip("needs SeaweedFS")
        self.rig, self._host = rig, host
        self.up()
        exported = dict(re.findall(r"(AWS_\w+)=(\S+)", (rig.path / "s3/env").read_text()))
        self.env = dict.fromkeys(["AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"]) | exported
        self.env |= {"no_proxy": "*", "NO_PROXY": "*"}

    def up(self):
        self._do("up", self._host)

    def down(self):
        """An outage. The objects are there again after `up`."""
        self._do("down")

    def mount(self, ws, host, *flags):
        """Mounts the bucket at /mnt/bucket with rclone."""
        store = f":s3,provider=Other,env_auth,endpoint='{self.env['AWS_ENDPOINT_URL']}':rig"
        self.rig.shell(host, "mkdir -p /mnt/bucket; ! mountpoint -q /mnt/bucket || umount /mnt/bucket")
        command = BIN / "rclone", "mount", "--daemon", "--config=/dev/null", "--cache-dir=/mnt/local/rclone", *flags
        env = self.env | {"PYTHON_TEST_MARK": None, "AWS_CA_BUNDLE": None}
        result = ws.run(*self.rig.on(host), *command, store, "/mnt/bucket", env=env, cwd="/")
        assert result.returncode == 0, result.stderr

    def _do(self, *words):
        env = {"RIG_DIR": str(self.rig.path), "PATH": f"{BIN}:{os.environ['PATH']}"}
        subprocess.run([SCRIPT.with_name("s3.sh"), *words], env=env, check=True, timeout=200)
