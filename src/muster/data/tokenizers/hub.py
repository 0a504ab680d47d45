"""Download a tokenizer's files from the Hugging Face Hub.

The files are downloaded once per cache, and the Hub is not asked again. So a corpus reopens without the network, and
keeps its tokens when the repository changes. For the same reason, a file is left out only if the Hub says that it does
not exist, and never because a request failed.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from muster.data.cache import entries
from muster.data.errors import DataError, require
from muster.data.remote import errors as remote

_HINT = (
    "check the name, and set HF_TOKEN if the model is gated; or copy its tokenizer files to a directory, and pass that"
)


def fetch(name: str, layouts: Sequence[Sequence[str]], configs: Sequence[str]) -> Path:
    """Return a cached directory with the first of `layouts` that the repository has, and any of `configs`."""
    target = entries.entry_path("tokenizers", entries.cache_key(name))
    if target.is_dir():
        entries.mark_used(target)
        return target
    # Contact the Hub before taking the lease. Otherwise, if the Hub is down, each rank would wait for it in turn.
    repository = _Repository(name, configs[0])

    def fill(directory: Path) -> None:
        layout = next((files for files in layouts if all(map(repository.file, files))), None)
        if layout is None:
            raise repository.failure or DataError(
                f"{name} is not a local path, and {repository.address} has no tokenizer", hint=_HINT
            )
        for file in (*layout, *configs):
            if source := repository.file(file):
                (directory / file).parent.mkdir(exist_ok=True)
                shutil.copyfile(source, directory / file)

    return entries.build_once(target, fill, f"the tokenizer {name}")


class _Repository:
    """A model's repository. If the Hub cannot be reached, files come from the Hugging Face cache on this host."""

    def __init__(self, name: str, config: str) -> None:
        self._hub = hub = require("huggingface_hub")
        self._name, _, revision = name.partition("@")
        self._revision = revision or None
        self._found: dict[str, str | None] = {}
        self.address = remote.redact(f"{require('huggingface_hub.constants').ENDPOINT}/{self._name}")
        self.failure: DataError | None = None
        try:
            url = hub.hf_hub_url(self._name, config, revision=self._revision)
            remote.call_with_timeout(lambda: hub.get_hf_file_metadata(url))
        except Exception as error:  # the type depends on the HTTP library that huggingface_hub uses
            if not _is_absent(error):
                self.failure = self._not_fetched(error)
                if not self.file(config):
                    raise self.failure from None

    def file(self, name: str) -> str | None:
        """Return the local path of one of the repository's files, or None if there is no such file."""
        if name not in self._found:
            try:
                self._found[name] = self._hub.hf_hub_download(
                    self._name, name, revision=self._revision, local_files_only=bool(self.failure)
                )
            except Exception as error:
                if not self.failure and not _is_absent(error):
                    raise self._not_fetched(error) from None
                self._found[name] = None
        return self._found[name]

    def _not_fetched(self, error: Exception) -> DataError:
        return DataError(
            f"the tokenizer {self._name} is not a local path, and cannot be downloaded from the Hub",
            evidence=remote.RemoteError(self.address, error.__cause__ or error, _HINT).message,
            hint=_HINT,
        )


def _is_absent(error: BaseException) -> bool:
    return any(getattr(getattr(each, "response", 0), "status_code", 0) == 404 for each in (error, error.__cause__))
