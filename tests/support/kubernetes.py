"""A real Kubernetes on the test hosts, and a user who has only the `edit` role there."""

import contextlib
import json
import os
import re
import subprocess
import sys

import yaml

from tests.support.harness import Live, wait_until
from tests.support.hosts import SCRIPT, Rig
from tests.support.needs import KUBERNETES_BIN, require_marker

# The image is busybox. These make this very Python, with its libraries, the image's.
_PYTHON = ["/usr/bin/python3", os.path.realpath(sys.executable)] if sys.base_prefix == "/usr" else [sys.base_prefix]
_MOUNTED = list(dict.fromkeys(["/lib", "/usr/lib", *_PYTHON, sys.prefix]))


@contextlib.contextmanager
def kubernetes_rig(count):
    """The control plane is on n1, and each host has a kubelet and claims 2 GPUs."""
    require_marker("kubernetes")
    with Rig(count) as rig:
        env = {"RIG_DIR": str(rig.path), "PATH": f"{KUBERNETES_BIN}:{os.environ['PATH']}"}
        subprocess.run([SCRIPT.with_name("kubernetes.sh"), "up"], env=env, check=True, timeout=280)
        yield rig


class User:
    """Works on n1. Every pod has the workspace at /shared, so that a test can pace its ranks through files."""

    def __init__(self, ws, rig):
        self.ws, self.rig = ws, rig
        ws.env["PATH"] += f":{KUBERNETES_BIN}"
        ws.env |= {"KUBECONFIG": f"{rig.path}/kubernetes/user.conf", "KUBECACHEDIR": f"{rig.path}/kubectl-cache"}

    def flags(self, labels=None, container=None, **spec):
        """Those of a job in the test's image, with these additions to its pod."""
        paths = {**{path: path for path in _MOUNTED}, "/shared": str(self.ws.path)}
        volumes = [{"name": f"v{n}", "hostPath": {"path": source}} for n, source in enumerate(paths.values())]
        mounts = [{"name": f"v{n}", "mountPath": path, "readOnly": path != "/shared"} for n, path in enumerate(paths)]
        first = {"name": "train", "workingDir": "/shared", "volumeMounts": mounts} | (container or {})
        template = {"metadata": {"labels": labels}, "spec": {"containers": [first], "volumes": volumes, **spec}}
        path = self.ws.write("../pod.yaml", yaml.safe_dump(template))
        return "--on", "kubernetes", "--image", "localhost/rig:1", "--python", sys.executable, f"--pod-template={path}"

    def muster(self, *args, code=0, **options):
        result = self.ws.run(*self.rig.on("n1"), "muster", *args, **options)
        assert code in (None, result.returncode), f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def why(self):
        return json.loads(self.muster("why", "--json").stdout)

    def submit(self, *args, command="run", **options):
        """Follows it, as a `Live` with the Job's name as `name`."""
        live = Live(self.ws, *self.rig.on("n1"), "muster", command, *args, **options)
        live.says(r"Kubernetes Job \S+,")
        live.name = re.search(r"Kubernetes Job (\S+),", live.said)[1]
        return live

    def detach(self, *args):
        """Returns the Job's name."""
        return re.search(r"Kubernetes Job (\S+),", self.muster("run", "--detach", *args).stderr)[1]

    def kubectl(self, *args, admin=False, **options):
        env = {"KUBECONFIG": f"{self.rig.path}/kubernetes/admin.conf"} if admin else {}
        result = self.ws.run(*self.rig.on("n1"), "kubectl", *args, env=env, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def create(self, manifest, *, admin=True):
        self.kubectl("create", "-f", "-", input=json.dumps(manifest), admin=admin)

    def get(self, kinds, job):
        return json.loads(self.kubectl("get", kinds, "-l", f"muster/job={job}", "-o", "json"))["items"]

    def pod(self, job, index):
        """The newest pod with this index."""
        pods = [pod for pod in self.get("pods", job) if pod["spec"]["hostname"] == f"{job}-{index}"]
        return max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/default/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", input=json.dumps(eviction), admin=True)

    def await_end(self, job, timeout=120):
        """Returns "Complete" or "Failed", and runs no command of Muster's meanwhile."""

        def ending():
            conditions = self.get("jobs", job)[0]["status"].get("conditions", [])
            return next((each["type"] for each in conditions if each["type"] in ("Complete", "Failed")), None)

        return wait_until(ending, timeout, interval=0.5)

    def leave(self):
        self.kubectl("delete", "jobs,pods", "--all", "--wait=false", "--grace-period=1", admin=True)
