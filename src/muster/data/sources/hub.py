"""List and download the data files of a dataset on the Hugging Face Hub. No loading script is ever run."""

import re
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

from muster import formatting
from muster.data.distributed import notice_on_rank_zero
from muster.data.errors import DataError, require
from muster.data.formats import registry
from muster.data.sources import downloads, names
from muster.data.sources.downloads import File, Listing
from muster.data.sources.names import Splits

PREFIX = "hf://datasets/"
# Where the Hub keeps its own Parquet copy of a dataset, as CONFIGURATION/SPLIT/0000.parquet.
_CONVERTED = "refs/convert/parquet"
_ADDRESS = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)(?:@({_CONVERTED}|refs/pr/\d+|[^/]+))?(?:/(.*))?")

Paths = dict[str, list[str]]


def splits(location: str, any_extension: bool) -> Splits:
    """Return the files of a dataset on the Hub, by split."""
    found = _HubDataset(downloads.redact(location), any_extension)
    return downloads.list_or_use_cached(found.address, any_extension, found.list_files, found.download)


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
        self._any_extension = any_extension
        self._commit = ""
        self._hint = (
            f"{'' if location.startswith(PREFIX) else 'no local path has this name either; '}"
            "check the name, and set the environment variable HF_TOKEN for a private or gated dataset; or run "
            f"`hf download {self._repo} --repo-type dataset --local-dir DIR` elsewhere, and give that directory"
        )

    def list_files(self) -> Listing:
        """Ask the Hub for the dataset's files, and group the selected ones by split."""
        info = self._dataset_info(self._revision)
        converted = self._revision == _CONVERTED
        if not self._revision and _has_only_a_script(_versions(info)):
            info, converted = self._dataset_info(_CONVERTED), True
        self._commit, versions = info.sha, _versions(info)
        paths = list(versions)
        found = self._select(paths, _converted_configs(paths) if converted else _card_configs(info))
        return {
            split: [File(f"{PREFIX}{self._repo}/{path}", path, versions[path]) for path in chosen]
            for split, chosen in found.items()
        }

    def download(self, file: File, target: Path) -> None:
        """Download one file, at the commit that was listed."""
        scratch = target.with_name("hub")
        with downloads.remote_errors(file.name, self._hint):
            path = require("huggingface_hub").hf_hub_download(
                self._repo, file.path, repo_type="dataset", revision=self._commit, local_dir=scratch
            )
        Path(path).rename(target)
        shutil.rmtree(scratch)

    def _dataset_info(self, revision: str | None) -> Any:
        api = require("huggingface_hub").HfApi()
        name = f"{self.address} at {revision} (it has only a loading script)" if revision != self._revision else None
        with downloads.remote_errors(name or self.address, self._hint):
            if require("huggingface_hub.constants").HF_HUB_OFFLINE:
                raise ConnectionError(0, "HF_HUB_OFFLINE is set")
            return api.dataset_info(
                self._repo, revision=revision, files_metadata=True, timeout=downloads.TIMEOUT_SECONDS
            )

    def _select(self, paths: list[str], configs: dict[str, dict[str, Any]]) -> Paths:
        if self._inside in paths:
            return {"train": [self._inside]}
        if "*" in self._inside:
            return {"train": names.data_files(_matching(paths, [self._inside]), self.address, self._any_extension)}
        if self._inside in configs:
            return self._configured(paths, configs[self._inside])
        if self._inside or not configs:
            return self._by_names(paths, self._inside)
        defaults = [config for name, config in configs.items() if name == "default" or config.get("default")]
        if not defaults and len(configs) > 1:
            raise DataError(
                f"{self.address} has several configurations, and no default",
                evidence=formatting.listing(list(configs), 40),
                hint=f"name one, as in {self.address}/{next(iter(configs))}",
            )
        return self._configured(paths, (defaults or list(configs.values()))[0])

    def _configured(self, paths: list[str], config: dict[str, Any]) -> Paths:
        directory = str(config.get("data_dir") or "").removeprefix(".").strip("/")
        if not config.get("data_files"):
            return self._by_names(paths, directory)
        found = {}
        for split, patterns in _patterns(config["data_files"]).items():
            matches = _matching(paths, [f"{directory}/{pattern}".lstrip("/") for pattern in patterns])
            found[split] = names.data_files(matches, f"{self.address}:{split}", self._any_extension)
        return found

    def _by_names(self, paths: list[str], directory: str) -> Paths:
        prefix = f"{directory}/" if directory else ""
        inside = [path.removeprefix(prefix) for path in paths if path.startswith(prefix)]
        if any(path.startswith("partial-") for path in inside):
            notice_on_rank_zero(f"{self.address}: the Hub's Parquet copy holds only the first part of this dataset")
        found = names.by_split(inside, self.address, self._any_extension)
        # As in `datasets`, files of no split are ignored if there is a train split, and only one format is read.
        if "train" in found:
            found.pop("", None)
        return {
            split: [prefix + path for path in _of_one_format(chosen)]
            for split, chosen in names.unnamed_as_train(found).items()
        }


def _versions(info: Any) -> dict[str, str]:
    return {file.rfilename: file.blob_id or info.sha for file in info.siblings or []}


def _has_only_a_script(paths: dict[str, str]) -> bool:
    has_data = any(registry.format_of(path) and not names.is_side_file(path) for path in paths)
    return not has_data and any(path.endswith(".py") for path in paths)


def _card_configs(info: Any) -> dict[str, dict[str, Any]]:
    card = getattr(info, "card_data", None)
    configs = getattr(card, "configs", None)
    listed = configs if isinstance(configs, list) else []
    return {str(config.get("config_name", "default")): config for config in listed if isinstance(config, dict)}


def _converted_configs(paths: list[str]) -> dict[str, dict[str, Any]]:
    configs: dict[str, dict[str, Any]] = {}
    for parts in sorted(path.split("/") for path in paths if path.endswith(".parquet") and "/" in path):
        config = configs.setdefault(parts[0], {"data_dir": parts[0], "data_files": []})
        if len(parts) == 3 and not parts[1].startswith("partial-"):
            config["data_files"].append({"split": parts[1], "path": f"{parts[1]}/{parts[2]}"})
    partial = {path.partition("/")[0] for path in paths if "/partial-" in path}
    return {name: {"data_dir": name} if name in partial else config for name, config in configs.items()}


def _patterns(data_files: Any) -> Paths:
    """Return each split's patterns from a dataset card's `data_files`.

    A card gives one pattern, a list of patterns, or a list of splits that each have one pattern or a list.
    """
    found: Paths = {}
    for item in data_files if isinstance(data_files, list) else [data_files]:
        split, path = (item.get("split", "train"), item.get("path")) if isinstance(item, dict) else ("train", item)
        found.setdefault(str(split).lower(), []).extend(map(str, path if isinstance(path, list) else [path]))
    return found


def _matching(paths: list[str], patterns: list[str]) -> list[str]:
    wild = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translate(token: re.Match[str]) -> str:
        return wild.get(token[0]) or (token[0].replace("[!", "[^") if len(token[0]) > 1 else re.escape(token[0]))

    tokens = re.compile(r"\*\*/?|\[!?(?:0-9|a-z|A-Z|\w)+\]|.")
    regex = re.compile("|".join(tokens.sub(translate, pattern.removeprefix("./")) for pattern in patterns))
    return [path for path in paths if regex.fullmatch(path) and not any(map(names.is_hidden, path.split("/")))]


def _of_one_format(paths: list[str]) -> list[str]:
    counts = Counter(map(registry.format_of, paths))
    commonest = max(counts, key=lambda format: (counts[format], format == "parquet", format != "text"))
    return [path for path in paths if registry.format_of(path) == commonest]
