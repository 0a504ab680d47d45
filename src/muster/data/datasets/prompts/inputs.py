"""Find the files of a prompt dataset from a path as DeepSpeed-Chat takes it."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from muster.data.datasets.prompts.known_datasets import KNOWN_DATASETS
from muster.data.errors import DataError
from muster.data.formats import base
from muster.data.remote.errors import redact
from muster.data.remote.objects import is_url
from muster.data.sources import locate

_EVALUATION = ("eval", "validation", "valid", "val", "dev", "test", "evaluation", "testing")
_USUAL_FILES = ("train.json", "eval.json")


class Files(NamedTuple):
    """The files of one prompt dataset."""

    named: str  # a key of `KNOWN_DATASETS`, or empty
    train: list[base.Source]
    valid: list[base.Source]  # if there are none, a tenth of train is held out


def find_files(path: str) -> Files:
    """Return the train and valid files of a dataset. `PATH:TRAIN` or `PATH:TRAIN,VALID` names their splits."""
    path, given = locate.parse_splits(path)
    named = next((name for name in KNOWN_DATASETS if name in path), "")
    path = _resolve(path, named)
    if given:
        train, *valids = (locate.find(f"{path}:{split}") for split in given)
        return Files(named, train, valids[0] if valids else [])
    usual = [os.path.join(path, name) for name in _USUAL_FILES]
    if not named and all(map(os.path.isfile, usual)):  # any other files beside them are ignored
        train_file, valid_file = usual
        return Files("", locate.find(train_file), locate.find(valid_file))
    splits = locate.find_splits(path)
    wanted = KNOWN_DATASETS[named].evaluation if named else _EVALUATION
    train, valid = _first_split(splits, ("train", "training")), _first_split(splits, wanted)
    if len(splits) == 1 and not os.path.isdir(path):  # a single split is trained on, whatever its name
        train, valid = next(iter(splits.values())), []
    if not train or (named and wanted and not valid):
        likely = sorted(splits, key=lambda split: "train" not in split)
        likely[1:] = [split for split in likely[1:] if "train" not in split]
        shown = redact(path) if is_url(path) else path
        raise DataError(
            f"{shown} has no {wanted[0] if train else 'train'} split",
            evidence=f"it has: {', '.join(splits) or 'none'}",
            hint=f"name the splits to train and to evaluate on, as in {shown}:{','.join(likely[:2])}",
        )
    return Files(named, train, valid)


def _resolve(path: str, named: str) -> str:
    """Return the location that one of DeepSpeed-Chat's dataset names stands for, or else the path itself."""
    if os.path.exists(os.path.expanduser(path)):
        path = os.path.expanduser(path)
    elif path == named:
        path = f"hf://datasets/{KNOWN_DATASETS[named].hub or named}/{KNOWN_DATASETS[named].file}".rstrip("/")
    elif "local/jsonfile" in path:
        path = _checkout_data_dir()
    if named and os.path.isfile(single_file := os.path.join(path, KNOWN_DATASETS[named].file)):
        return single_file
    return path


def _first_split(splits: Mapping[str, list[base.Source]], names: Sequence[str]) -> list[base.Source]:
    return next((splits[name] for name in names if name in splits), [])


def _checkout_data_dir() -> str:
    """Return the directory that `local/jsonfile` means: `data` in the DeepSpeed-Chat checkout being run."""
    package = [Path(each).parent for each in getattr(sys.modules.get("dschat"), "__path__", ())]
    for directory in (*package, *Path(sys.argv[0]).absolute().parents[:3], Path.cwd()):
        if (directory / "data" / "train.json").is_file():
            return str(directory / "data")
    raise DataError(
        "cannot find data/train.json and data/eval.json, which local/jsonfile stands for",
        evidence="looked in the working directory, and in the directories above the script",
        hint="pass the directory that holds them instead",
    )
