"""Parses a SkyPilot task file.

Every value is kept as the text that was written, so `12:30:00` does not become 45000, nor `no` false.
"""

import difflib
import os
import re
from typing import NamedTuple

import yaml

from muster.errors import UsageError
from muster.tasks import shell_lint

MAX_BYTES = 1 << 20
SECRET_REFERENCE = "secrets:"

_APPLIED = ("name", "num_nodes", "resources", "envs", "secrets", "workdir", "file_mounts", "setup", "run")
_CLOUD_ONLY = (
    "volumes", "config", "service", "pool", "experimental", "event_callback", "inputs", "outputs", "managed_secrets",
    "api_server_access",
)  # fmt: skip
_RESOURCES = (
    "accelerators", "infra", "cloud", "region", "zone", "cpus", "memory", "instance_type", "use_spot", "disk_size",
    "disk_tier", "network_tier", "image_id", "ports", "labels", "autostop", "job_recovery", "max_hourly_cost", "any_of",
    "ordered", "accelerator_args", "priority", "local_disk", "priority_class", "volumes", "ephemeral_storage",
)  # fmt: skip


class Task(NamedTuple):
    """The keys of a task file that Muster uses."""

    name: str | None
    num_nodes: int | None
    gpus: int | None
    envs: dict[str, str | None]  # The value is None where the user must supply it.
    secrets: dict[str, str | None]
    workdir: str | None
    file_mounts: dict[str, str]  # The source of each target.
    setup: str | None  # Both scripts start with blank lines, so that their line numbers are those of the file.
    run: str | None
    notices: list[str]
    cloud_only_notices: list[str]  # Notices of the keys that have an effect only under SkyPilot.


def read_task(path: str, *, for_skypilot: bool = False) -> Task:
    """Read a task file. Raise `UsageError`, with the line number, if it is not a valid task.

    With `for_skypilot`, what Muster does not know or cannot apply is left out, for SkyPilot to judge.
    """
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the task file {path}: {error.strerror}", hint="check the path") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"the task file {path} is larger than {MAX_BYTES >> 20} MiB", hint="check the path")
    try:
        documents = [node for node in yaml.compose_all(data, Loader=yaml.SafeLoader) if not _is_null(node)]
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "indent with spaces, quote values that contain `: `, and start a script with `run: |`"
        raise UsageError(f"{path}:{line}: this is not YAML: {error.problem}", hint=hint) from None
    except (yaml.YAMLError, RecursionError):
        raise UsageError(f"{path} is not a task file: it is not UTF-8 text, or is nested too deeply") from None
    if len(documents) != 1:
        raise UsageError(f"{path} holds {len(documents)} tasks", hint="give Muster a file with one, and a `run:` key")
    return _Reader(path, for_skypilot).task(documents[0])


def _is_null(node: yaml.Node | None) -> bool:
    return node is None or node.tag.endswith(":null")


class _Reader:
    """Converts YAML nodes to a `Task`, and collects notices on the way."""

    def __init__(self, path: str, for_skypilot: bool) -> None:
        self._path, self._for_skypilot = path, for_skypilot
        self._notices: list[str] = []
        self._cloud_only_notices: list[str] = []

    def task(self, root: yaml.Node) -> Task:
        """Return the task that the file's root node describes."""
        keys = self._mapping(root, "a task", _APPLIED + _CLOUD_ONLY)
        self._note_cloud_only([key for key in keys if key in _CLOUD_ONLY])
        count = self._text(keys.get("num_nodes"), "num_nodes")
        if count is not None and not re.fullmatch(r"0*[1-9]\d{0,5}", count):
            raise self._error(keys["num_nodes"], f"num_nodes is {count!r}", "write a whole number, at least 1")
        task = Task(
            name=self._text(keys.get("name"), "name"),
            num_nodes=int(count) if count else None,
            gpus=self._gpus(keys.get("resources")),
            envs=self._env_vars(keys.get("envs"), "envs"),
            secrets=self._env_vars(keys.get("secrets"), "secrets"),
            workdir=self._workdir(keys.get("workdir")),
            file_mounts=self._mounts(keys.get("file_mounts")),
            setup=self._script(keys.get("setup"), "setup"),
            run=self._script(keys.get("run"), "run"),
            notices=self._notices,
            cloud_only_notices=self._cloud_only_notices,
        )
        if task.setup is None and task.run is None:
            raise self._error(root, "the task has nothing to run", "add a `run:` key")
        return task

    def _mapping(self, node: yaml.Node | None, what: str, known: tuple[str, ...] = ()) -> dict[str, yaml.Node]:
        if node is None or _is_null(node):
            return {}
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{what} must be a mapping", "write a `key: value` on each line")
        merged: dict[str, yaml.Node] = {}
        own: dict[str, yaml.Node] = {}
        for key_node, value in node.value:
            key = self._text(key_node, f"a key of {what}") or ""
            if key == "<<" and isinstance(value, yaml.MappingNode):
                merged |= {str(name.value): entry for name, entry in value.value}
            elif known and key not in known and not self._for_skypilot:
                nearest = difflib.get_close_matches(key.lower(), known, n=1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"the keys are: {', '.join(known)}"
                raise self._error(key_node, f"{what} has no key {key!r}", hint)
            elif key in own:
                raise self._error(key_node, f"{key!r} appears twice", "keep one")
            else:
                own[key] = value
        return merged | own

    def _text(self, node: yaml.Node | None, what: str) -> str | None:
        if node is None or _is_null(node):
            return None
        if not isinstance(node, yaml.ScalarNode) or "\0" in node.value:
            raise self._error(node, f"{what} must be text", "put it in quotes, or start a block of lines with |")
        return os.fsdecode(node.value.encode(errors="replace"))  # Whatever the locale, it reaches the hosts as UTF-8.

    def _env_vars(self, node: yaml.Node | None, what: str) -> dict[str, str | None]:
        has_references = self._for_skypilot and what == "secrets"  # SkyPilot looks up `secrets:NAME` itself.
        if has_references and isinstance(node, yaml.SequenceNode):
            return {}
        entries = self._mapping(node, what)
        if has_references:
            entries = {name: value for name, value in entries.items() if not name.startswith(SECRET_REFERENCE)}
        for name, value in entries.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise self._error(
                    value, f"{name!r} cannot be the name of an environment variable", "use letters, digits and _"
                )
        return {name: self._text(value, name) for name, value in entries.items()}

    def _gpus(self, node: yaml.Node | None) -> int | None:
        resources = self._mapping(node, "resources", _RESOURCES)
        self._note_cloud_only([f"resources.{key}" for key in resources if key != "accelerators"])
        wanted = resources.get("accelerators")
        if wanted is None or _is_null(wanted):
            return None
        # A list or a set offers alternatives. The hardware is already chosen here, so only the count applies.
        first = wanted.value[0] if not isinstance(wanted, yaml.ScalarNode) and wanted.value else wanted
        parts = [self._text(part, "accelerators") for part in (first if isinstance(first, tuple) else [first])]
        count = re.search(r":\s*(\d{1,4})(\.\d+)?\+?$", ":".join(filter(None, parts)))
        return max(int(count[1]), 1 if count[2] else 0) if count else 1

    def _workdir(self, node: yaml.Node | None) -> str | None:
        if isinstance(node, yaml.MappingNode):
            if self._for_skypilot:
                return None
            raise self._error(
                node, "a workdir from a git address cannot be used here", "clone it, and name that directory"
            )
        return self._text(node, "workdir")

    def _mounts(self, node: yaml.Node | None) -> dict[str, str]:
        mounts = {}
        for target, value in self._mapping(node, "file_mounts").items():
            source = self._mapping(value, target).get("source") if isinstance(value, yaml.MappingNode) else value
            text = self._text(source, target) if isinstance(source, yaml.ScalarNode) else None
            if text and "://" not in text:
                mounts[target] = text
            else:
                self._cloud_only_notices.append(
                    f"{self._at(value)}: file_mounts {target} is not mounted: its source is not local"
                )
        return mounts

    def _script(self, node: yaml.Node | None, what: str) -> str | None:
        text = self._text(node, what)
        if not isinstance(node, yaml.ScalarNode) or not text or not text.strip():
            return None
        # The text of a block starts on the line after its `|` or `>`.
        lines_before = node.start_mark.line + 1 if node.style in ("|", ">") else node.start_mark.line
        text = "\n" * lines_before + text
        for line, word in shell_lint.version_redirections(text):
            self._notices.append(
                f"warning: {self._path}:{line}: the shell reads {word} as a redirection, so the version is ignored"
                f"\n  hint: put it in quotes: '{word}'"
            )
        for line in shell_lint.background_pipelines(text):
            self._notices.append(
                f"warning: {self._path}:{line}: a failure on the left of a pipeline in the background cannot be seen"
                "\n  hint: write it as ( a | b ) &"
            )
        return text

    def _note_cloud_only(self, keys: list[str]) -> None:
        if keys:
            self._cloud_only_notices.append(
                f"{self._path}: no effect on machines that you already have: {', '.join(keys)}"
            )

    def _at(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"

    def _error(self, node: yaml.Node, message: str, hint: str) -> UsageError:
        return UsageError(f"{self._at(node)}: {message}", hint=hint)
