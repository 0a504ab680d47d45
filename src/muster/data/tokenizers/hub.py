"""A tokenizer's files from the Hugging Face hub.

They are fetched once per cache. The hub is not asked again, so a corpus reopens without the network, and keeps its
tokens when the repository changes. Hence a file may be left out only if the hub says that there is none.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from muster.data.cache import entries
from muster.data.errors import DataError, need
from muster.data.sources import downloads

_HINT = "check the name, and HF_TOKEN if it is gated; or copy its tokenizer files to a folder, and name that"


def fetch(name: str, layouts: Sequence[Sequence[str]], configs: Sequence[str]) -> Path:
    """A folder with the first of `layouts` that the repository has, and those of `configs`."""
    target = entries.folder("tokenizers", entries.key_of(name))
    if target.is_dir():
        entries.mark_used(target)
        return target
    # Asked before taking the lease, or each rank in turn would wait for a hub that is down.
    repository = _Repository(name, configs[0])

    def fill(folder: Path) -> None:
        layout = next((files for files in layouts if all(map(repository.file, files))), None)
        if layout is None:
            raise repository.failure or DataError(
                f"{name} is no file or folder here, and {repository.address} has no tokenizer", hint=_HINT
            )
        for file in (*layout, *configs):
            if source := repository.file(file):
                shutil.copyfile(source, folder / file)

    return entries.once(target, fill, f"the tokenizer {name}")


class _Repository:
    """Where the hub does not answer, the copies that transformers left in its own cache serve."""

    def __init__(self, name: str, config: str) -> None:
        self._hub = hub = need("huggingface_hub")
        self._name, _, revision = name.partition("@")
        self._revision = revision or None
        self._found: dict[str, str | None] = {}
        self.address = downloads.public(f"{need('huggingface_hub.constants').ENDPOINT}/{self._name}")
        self.failure: DataError | None = None
        try:
            url = hub.hf_hub_url(self._name, config, revision=self._revision)
            downloads.promptly(lambda: hub.get_hf_file_metadata(url))
        except Exception as error:  # its errors come from whichever HTTP library this version uses
            if not _is_absent(error):
                self.failure = self._not_fetched(error)
                if not self.file(config):
                    raise self.failure from None

    def file(self, name: str) -> str | None:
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
            f"the tokenizer {self._name} is no file or folder here, and cannot be fetched from the hub",
            evidence=downloads.RemoteError(self.address, error.__cause__ or error, _HINT).message,
            hint=_HINT,
        )


def _is_absent(error: BaseException) -> bool:
    return any(getattr(getattr(each, "response", 0), "status_code", 0) == 404 for each in (error, error.__cause__))
