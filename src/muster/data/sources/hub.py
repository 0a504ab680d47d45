"""List and download the data files of a dataset on the Hugging Face Hub. No loading script is ever run.

`datasets` decides which files make up a configuration and a split, and `huggingface_hub` lists and downloads them.
"""

import contextlib
import glob
import os
import posixpath
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from muster import formatting
from muster.data.distributed import notice_on_rank_zero
from muster.data.errors import DataError, notice, require
from muster.data.formats.registry import format_of
from muster.data.remote import errors
from muster.data.sources import downloads, names
from muster.data.sources.downloads import File, Listing
from muster.data.sources.names import Splits

PREFIX = "hf://datasets/"
# Where the Hub keeps its own Parquet copy of a dataset, as CONFIGURATION/SPLIT/0000.parquet.
_CONVERTED = "refs/convert/parquet"
_ADDRESS = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)(?:@({_CONVERTED}|refs/pr/\d+|[^/]+))?(?:/(.*))?")
_RATE_LIMIT_PATIENCE = 900.0  # The Hub counts requests in windows of five minutes.

Paths = dict[str, list[str]]
_Result = TypeVar("_Result")


def splits(location: str, any_extension: bool) -> Splits:
    """Return the files of a dataset on the Hub, by split."""
    found = _HubDataset(errors.redact(location), any_extension)
    return downloads.list_or_use_cached(
        found.address, any_extension, found.list_files, found.download, found.list_standard_cache
    )


class _HubDataset:
    """A dataset on the Hub, or the part of one that an address selects."""

    def __init__(self, location: str, any_extension: bool) -> None:
        match = _ADDRESS.fullmatch(location.removeprefix(PREFIX).rstrip("/"))
        if not match:
            raise DataError(
                f"{location} does not name a dataset on the Hugging Face Hub", hint=f"write {PREFIX}OWNER/NAME[/DIR]"
            )
        self.address = PREFIX + match[0]
        self._repo, self._revision, self._inside = match[1], match[2], match[3] or ""
        self._script = f"{self._repo.partition('/')[2]}.py"
        self._any_extension = any_extension
        self._hint = (
            f"{'' if location.startswith(PREFIX) else 'no local path has this name either; '}"
            "check the name, and set the environment variable HF_TOKEN for a private or gated dataset; or run "
            f"`hf download {self._repo} --repo-type dataset` where the Hub can be reached"
        )

    def list_files(self) -> Listing:
        """Ask the Hub for the selected files, by split."""
        return self._ask(self.address, self._list_on_hub)

    def download(self, file: File, target: Path) -> None:
        """Download one file, at the commit that was listed. The library resumes a transfer that was broken."""
        commit, _, path = file.path.partition("/")
        options = {"repo_type": "dataset", "revision": commit, "local_dir": target.with_name("hub")}
        get = require("huggingface_hub").hf_hub_download
        Path(self._ask(file.name, lambda: get(self._repo, path, **options))).rename(target)

    def list_standard_cache(self) -> Listing:
        """Return the selected files that `hf download` or `datasets` has left in the Hub's own cache."""
        try:
            options = {"repo_type": "dataset", "revision": self._revision, "local_files_only": True}
            folder = require("huggingface_hub").snapshot_download(self._repo, **options)
        except OSError as error:  # Recent versions refuse a snapshot of which only a part was downloaded.
            folder = getattr(error, "snapshot_path", None)
        if not folder or os.path.exists(os.path.join(folder, self._script)):
            return {}
        system, root = require("fsspec").filesystem("file"), str(folder)
        try:
            found = self._select(system, root, root, None)
        except FileNotFoundError:
            return {}
        if not self._names_files(system, root):
            names.check_all_shards(
                [path for paths in found.values() for path in paths], f"the Hub's cache of {self.address}"
            )
        count = formatting.count(sum(map(len, found.values())), "file")
        notice_on_rank_zero(f"{self.address}: the Hub cannot be reached, so the {count} in {root} stand for all of it")
        return {
            split: [File(f"{PREFIX}{self._repo}/{path}", path, "", f"{root}/{path}") for path in paths]
            for split, paths in found.items()
        }

    def _ask(self, name: str, function: Callable[[], _Result]) -> _Result:
        """Call the Hub, and wait for as long as it asks if there have been too many requests."""
        give_up_at = time.monotonic() + _RATE_LIMIT_PATIENCE
        with errors.remote_errors(name, self._hint):
            while True:
                try:
                    return function()
                except Exception as error:
                    wait = _seconds_to_wait(error)
                    if wait is None or time.monotonic() + wait > give_up_at:
                        raise
                notice(f"the Hub has had too many requests, and asks for a wait of {formatting.duration(wait)}")
                time.sleep(wait)

    def _list_on_hub(self) -> Listing:
        hub = require("huggingface_hub")
        if require("huggingface_hub.constants").HF_HUB_OFFLINE:
            raise ConnectionError(0, "HF_HUB_OFFLINE is set")
        system, commit = hub.HfFileSystem(), self._commit(self._revision)
        root = f"datasets/{self._repo}@{commit}"
        if not self._revision and not self._names_files(system, root) and self._is_script(system, root):
            commit, found = self._without_script(system, root, commit)
        elif self._revision == _CONVERTED:
            found = self._converted(system, root)
        else:
            found = self._select(system, root, self._repo, commit)
        directory = posixpath.commonpath([posixpath.dirname(path) for paths in found.values() for path in paths])
        tree = hub.HfApi().list_repo_tree(self._repo, directory, recursive=True, revision=commit, repo_type="dataset")
        versions = {each.path: getattr(each, "blob_id", commit) for each in tree}

        def file(path: str) -> File:
            copy = hub.try_to_load_from_cache(self._repo, path, revision=commit, repo_type="dataset")
            name, version = f"{PREFIX}{self._repo}/{path}", versions.get(path, commit)
            return File(name, f"{commit}/{path}", version, copy if isinstance(copy, str) else "")

        return {split: list(map(file, paths)) for split, paths in found.items()}

    def _commit(self, revision: str | None) -> str:
        api = require("huggingface_hub").HfApi()
        return str(api.dataset_info(self._repo, revision=revision, expand=["sha"], timeout=errors.TIMEOUT_SECONDS).sha)

    def _without_script(self, system: Any, root: str, commit: str) -> tuple[str, Paths]:
        """Return the commit and the paths of the Hub's Parquet copy, or else of files that are named for splits."""
        try:
            converted = self._commit(_CONVERTED)
        except require("huggingface_hub.utils").HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
        else:
            return converted, self._converted(system, f"datasets/{self._repo}@{converted}")
        # A text file beside a script is usually a list of URLs.
        paths = [path.removeprefix(f"{root}/") for path in system.find(f"{root}/{self._inside}".rstrip("/"))]
        tables = [path for path in paths if format_of(path) not in (None, "text") and not names.is_side_file(path)]
        found = names.by_split(tables, self.address, False) if tables else {}
        if "train" in found and "" not in found:
            notice(f"{self.address}: its loading script is not run; reading {formatting.listing(tables, 3)}")
            return commit, found
        raise DataError(
            f"cannot read {self.address}: it has only a loading script, which Muster does not run",
            evidence="the Hub has no Parquet copy of it either",
            hint=f"download its data as its page describes; or name files of it, as in '{self.address}/**/*.jsonl'",
        )

    def _is_script(self, system: Any, root: str) -> bool:
        """Beside a script, files such as lists of URLs are not the data, unless the card says which are."""
        listed = map(posixpath.basename, system.ls(root, detail=False))
        return self._script in listed and not any("data_files" in each for each in _configs(system, root).values())

    def _names_files(self, system: Any, root: str) -> bool:
        return glob.has_magic(self._inside) or (bool(self._inside) and system.isfile(f"{root}/{self._inside}"))

    def _select(self, system: Any, root: str, dataset: str, commit: str | None) -> Paths:
        """Return the paths of the selected files, by split. `dataset` is what `datasets` is to be given."""
        inside = self._inside
        if glob.has_magic(inside) and not system.isfile(f"{root}/{inside}"):
            found = system.glob(f"{root}/{inside}", detail=True)
            paths = [path.removeprefix(f"{root}/") for path, info in found.items() if info["type"] != "directory"]
            visible = [path for path in paths if not any(map(names.is_hidden, path.split("/")))]
            return {"train": names.data_files(visible, self.address, self._any_extension)}
        if self._names_files(system, root):
            return {"train": [inside]}
        configs = _configs(system, root)
        if inside in configs:
            # With its files given, `datasets` does not first list those of another configuration.
            given = None if configs[inside].get("data_dir") else configs[inside].get("data_files")
            options = {"name": inside, "data_files": given}
        else:
            options = {"data_dir": inside or None, "name": next(iter(configs), None) if inside else None}
        with self._explained(list(configs)):
            by_split = _data_files(dataset, commit, options)
        marker = f"{root}/"
        return {
            str(split).lower(): names.data_files(
                [url.partition(marker)[2] for url in urls], self.address, self._any_extension
            )
            for split, urls in by_split.items()
        }

    @contextlib.contextmanager
    def _explained(self, configs: list[str]) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if "Config name is missing" in str(error):
                raise self._no_default_error(configs) from None
            hint = f"name its files with a pattern, as in '{PREFIX}{self._repo}/**/*.jsonl'"
            said = formatting.shorten(" ".join(str(error).split()), 400)
            raise DataError(f"cannot tell which files make up {self.address}", evidence=said, hint=hint) from None

    def _converted(self, system: Any, root: str) -> Paths:
        """Return the paths in the Hub's Parquet copy, whose directories name the configurations and the splits."""
        if self._names_files(system, root):
            return self._select(system, root, self._repo, None)
        configs = [posixpath.basename(each["name"]) for each in system.ls(root) if each["type"] == "directory"]
        if not self._inside and "default" not in configs and len(configs) != 1:
            raise self._no_default_error(configs)
        config = self._inside or ("default" if "default" in configs else configs[0])
        found: Paths = {}
        for path in sorted(system.glob(f"{root}/{config}/**/*.parquet")):
            found.setdefault(posixpath.basename(posixpath.dirname(path)).lower(), []).append(path[len(root) + 1 :])
        if any(split.startswith("partial-") for split in found):
            notice(f"{self.address}: the Hub's Parquet copy holds only the first part of this dataset")
        if not found:
            raise FileNotFoundError
        return {split.removeprefix("partial-"): paths for split, paths in found.items()}

    def _no_default_error(self, configs: list[str]) -> DataError:
        return DataError(
            f"{self.address} has several configurations, and no default",
            evidence=formatting.listing(configs, 40),
            hint=f"name one, as in {self.address}/{next(iter(configs), 'NAME')}",
        )


def _configs(system: Any, root: str) -> dict[str, dict[str, Any]]:
    """Return the configurations that the dataset's card lists, by name."""
    if not system.isfile(f"{root}/README.md"):
        return {}
    card = require("huggingface_hub").DatasetCard(system.read_text(f"{root}/README.md"), ignore_metadata_errors=True)
    listed = card.data.to_dict().get("configs")
    configs = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    return {str(config.get("config_name", "default")): config for config in configs}


def _data_files(dataset: str, commit: str | None, options: dict[str, Any]) -> Paths:
    """Have `datasets` resolve the files. Given a commit, it asks no server but the Hub."""
    datasets = require("datasets")
    counts_downloads, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, False
    try:
        with tempfile.TemporaryDirectory() as unused:
            return dict(
                datasets.load_dataset_builder(dataset, revision=commit, cache_dir=unused, **options).config.data_files
            )
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts_downloads


def _seconds_to_wait(error: BaseException | None) -> float | None:
    """Return how long the Hub has asked to be left alone, or None if that is not what the error is about."""
    while error is not None:
        if getattr(response := getattr(error, "response", None), "status_code", None) == 429 and response is not None:
            asked = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
            text = asked[1] if asked else response.headers.get("Retry-After", "")
            return max(int(text), 1) if text.isdecimal() else 30
        error = error.__cause__ or error.__context__
    return None
