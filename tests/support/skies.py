"""SkyPilot, in an environment of its own and only ever on test hosts, which have no route out."""

import json
import os
import subprocess

import pytest

from tests.support.harness import ROOT

SKY = ROOT / ".venv" / "sky" / "bin"

# On each node SkyPilot downloads uv, which downloads Python and SkyPilot. This gives it the installed ones instead.
_UV = """#!/bin/sh
if [ "$1" = venv ]; then
  {python} -m venv --without-pip "$3"
  echo {site} >"$(echo "$3"/lib/*/site-packages)/sky.pth"
fi
"""
_PROLOG = """#!/bin/sh
for cluster in {home}/.sky_clusters/*/; do
  [ -d "$cluster" ] && mkdir -p "$cluster/.local/bin" && ln -sf {home}/uv "$cluster/.local/bin/uv"
done
exit 0
"""
_CATALOGS = {
    "common/accelerators": "AcceleratorName,Clouds\nT4,['AWS']\n",
    "aws/vms": "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,"
    "AvailabilityZone,Arch\ng4dn.xlarge,T4,1,4,16,,0.526,0.2,us-east-1,use1-az1,x86_64\n",
    "aws/images": "Tag,Region,OS,OSVersion,ImageId,CreationDate\n"
    + "".join(
        f"skypilot:{tag},us-east-1,ubuntu,22.04,ami-12c6146b,20260101\n"
        for tag in ("custom-gpu-ubuntu", "custom-gpu-ubuntu-cuda13", "custom-cpu-ubuntu")
    ),
    "aws/instance_quota_mapping": "InstanceType,SpotInstanceCode,OnDemandInstanceCode\n"
    "g4dn.xlarge,L-3819A6DF,L-DB2E81BA\n",
}


def need_sky():
    if not (SKY / "sky").exists():
        pytest.skip("needs SkyPilot: make .venv/.sky")


class Sky:
    """A user of SkyPilot on n1, with a home that all the hosts share, and hosts that know their own addresses."""

    def __init__(self, rig, home, hosts):
        self.rig, self.home = rig, home
        (home / ".ssh").mkdir(mode=0o700)
        for host in hosts:
            rig.move_home(host, home)
            rig.shell(host, f"cat {rig.path}/addresses >/etc/hosts; echo 127.0.0.1 localhost >>/etc/hosts")
        # SkyPilot names its ssh control sockets in the shared /tmp after this, which it would derive from root@n1.
        # Two rigs have the same addresses, so one would then be led into the other's hosts.
        self.write(".sky/user_hash", os.urandom(4).hex())
        self.env = {
            "HOME": str(home),
            "PATH": f"{SKY}:/usr/bin:/bin",
            "SKYPILOT_DISABLE_USAGE_COLLECTION": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this backwards; SkyPilot builds a wheel of itself
            "PIP_NO_INDEX": "1",
        }

    def write(self, name, text):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(text)
        (self.home / name).chmod(0o700)

    def use_slurm(self):
        (site,) = SKY.parent.glob("lib/*/site-packages")
        self.write("uv", _UV.format(python=SKY / "python", site=site))
        self.write("prolog", _PROLOG.format(home=self.home))
        self.write(".slurm/config", "Host rig\n HostName 10.77.0.1\n User root\n IdentityFile /etc/ssh/id_ed25519\n")
        self.write(
            ".sky/config.yaml",
            json.dumps({"allowed_clouds": ["slurm"], "slurm": {"cluster_configs": {"rig": {"tmpdir": "/mnt/local"}}}}),
        )
        self.rig.start_slurm()
        self.rig.shell("n1", f"echo TaskProlog={self.home}/prolog >>/etc/slurm/slurm.conf; scontrol reconfigure")
        return self

    def use_mock_aws(self):
        for name, text in _CATALOGS.items():
            self.write(f".sky/catalogs/v8/{name}.csv", text)
        self.write(".aws/credentials", "[default]\naws_access_key_id = mock\naws_secret_access_key = mock\n")
        self.write(".sky/config.yaml", "allowed_clouds: [aws]\n")
        self.env |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:5000", "AWS_DEFAULT_REGION": "us-east-1"}
        self.rig.shell("n1", f"setsid -f {SKY}/moto_server >/var/log/moto.log 2>&1 </dev/null")
        self.rig.shell("n1", "until bash -c ': </dev/tcp/127.0.0.1/5000' 2>/dev/null; do sleep 0.2; done")
        return self

    def run(self, *argv, cwd="/", code=0):
        variables = [f"{name}={value}" for name, value in self.env.items()]
        command = [*self.rig.on("n1"), "env", "-i", *variables, *map(str, argv)]
        result = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)
        assert code in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def why(self):
        return json.loads(self.run("muster", "why", "--json").stdout)
