"""Calls to the user's kubectl."""

import json
import os
import subprocess
from typing import IO, Any, NamedTuple

from muster import formatting
from muster.errors import MusterError, UsageError
from muster.schedulers.kubernetes.pod import settings

Object = dict[str, Any]  # A Kubernetes object, or a part of one, as JSON has it.

TIMEOUT = 30.0


class KubectlError(MusterError):
    """kubectl failed, or gave no answer. The evidence is what it printed."""


class Kubectl(NamedTuple):
    """One cluster and namespace. A run records this, so that it is still found after the user has switched context."""

    kubeconfig: str  # The value of KUBECONFIG.
    context: str
    namespace: str

    @classmethod
    def current(cls, namespace: str | None) -> "Kubectl":
        """Return the context that kubectl would use now. Inside a pod there may be none."""
        paths = filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))
        kubectl = cls(os.pathsep.join(map(os.path.abspath, paths)), "", namespace or "")
        return kubectl._replace(context=json.loads(kubectl.call("config", "view", "-o", "json"))["current-context"])

    def call(self, *arguments: str, stdin: bytes | IO[bytes] = b"", timeout: float | None = TIMEOUT) -> bytes:
        """Run kubectl, and return its stdout."""
        result = self.run(*arguments, stdin=stdin, timeout=timeout)
        if result.returncode:
            said = formatting.printable(result.stderr.decode(errors="replace").strip()[-2000:])
            raise KubectlError(f"`kubectl {arguments[0]}` failed", evidence=said or f"exit code {result.returncode}")
        return result.stdout

    def run(
        self, *arguments: str, stdin: bytes | IO[bytes] = b"", timeout: float | None = TIMEOUT
    ) -> "subprocess.CompletedProcess[bytes]":
        """Run kubectl, and return its result whether or not it succeeded."""
        argv, env = self._command(arguments)
        source: dict[str, Any] = {"input": stdin} if isinstance(stdin, bytes) else {"stdin": stdin}
        try:
            return subprocess.run(argv, env=env, capture_output=True, timeout=timeout, **source)
        except FileNotFoundError:
            raise UsageError("Kubernetes is reached with kubectl, which is not on PATH", hint="install it") from None
        except subprocess.TimeoutExpired:
            text = f"`kubectl {arguments[0]}` gave no answer in {formatting.duration(timeout or 0)}"
            raise KubectlError(text, evidence=text) from None

    def interact(self, *arguments: str) -> int:
        """Run kubectl with this process's own streams, for as long as it takes, and return its exit code."""
        argv, env = self._command(arguments)
        return subprocess.call(argv, env=env)

    def _command(self, arguments: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
        flags = {"--context": self.context, "--namespace": self.namespace}
        argv = ["kubectl", *(f"{flag}={value}" for flag, value in flags.items() if value), *arguments]
        return argv, os.environ | {"KUBECONFIG": self.kubeconfig}

    def create(self, objects: list[Object]) -> str:
        """Create the objects, and return the namespace and uid of each. They go through stdin, as some are secret."""
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}).encode()
        output = "jsonpath={.metadata.namespace} {.metadata.uid}"
        return self.call("create", "--filename=-", f"--output={output}", stdin=listed, timeout=4 * TIMEOUT).decode()

    def get(self, kinds: str, selector: str) -> list[Object]:
        """List the objects that a --selector or --field-selector flag picks."""
        items: list[Object] = json.loads(self.call("get", kinds, selector, "--output=json"))["items"]
        return items


def in_pod(pod: str, python: str, module: str, *arguments: str) -> list[str]:
    """Return kubectl's arguments for running one of Muster's modules in a pod."""
    command = settings.command(python, module, *arguments)
    return ["exec", "--stdin", f"--container={settings.CONTAINER}", pod, "--", *command]
