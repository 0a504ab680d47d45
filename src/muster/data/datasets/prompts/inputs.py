"""From a path as DeepSpeed-Chat takes it to the files of a prompt set, and the way to read them."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from muster.data.datasets.prompts.converters import Chats, Exchanges
from muster.data.datasets.prompts.known_datasets import NAMED, PREFERENCES
from muster.data.errors import DataError
from muster.data.formats import base, registry
from muster.data.sources import locate
from muster.data.tokenizers.spec import Spec

_EVALUATION = ("eval", "validation", "valid", "val", "dev", "test", "evaluation", "testing")
_USUAL_FILES = ("train.json", "eval.json")


class Files(NamedTuple):
    named: str  # one of `NAMED`, or empty
    train: list[base.Source]
    valid: list[base.Source]  # with none, a tenth of train is held out


def find_files(path: str) -> Files:
    named = next((name for name in NAMED if name in path), "")
    if os.path.exists(os.path.expanduser(path)):
        path = os.path.expanduser(path)
    elif path == named:
        path = f"hf://datasets/{NAMED[named].hub or named}/{NAMED[named].file}".rstrip("/")
    elif "local/jsonfile" in path:
        path = _application_data()
    if named and os.path.isfile(whole := os.path.join(path, NAMED[named].file)):
        path = whole
    usual = [os.path.join(path, name) for name in _USUAL_FILES]
    if not named and all(map(os.path.isfile, usual)):  # whatever else lies beside them
        return Files("", locate.find(usual[:1]), locate.find(usual[1:]))
    splits = locate.find_splits(path)
    wanted = NAMED[named].evaluation if named else _EVALUATION
    train, valid = (next((splits[n] for n in each if n in splits), []) for each in (("train", "training"), wanted))
    if len(splits) == 1 and not os.path.isdir(path):  # whatever its name says
        train, valid = next(iter(splits.values())), []
    if not train or (named and wanted and not valid):
        raise DataError(
            f"{path} has no {wanted[0] if train else 'train'} split",
            evidence=f"it has: {', '.join(splits) or 'none'}",
            hint="name the folder that holds the whole set, with each split's name in its files' names",
        )
    return Files(named, train, valid)


def converter(
    files: Files, columns: Sequence[str] | None, tokenizer: Spec, phase: int, end_token: str | None
) -> Exchanges | Chats:
    first = files.train[0]
    if files.named:
        return Exchanges(files.named, NAMED[files.named].columns, phase, end_token)
    given = (columns,) if isinstance(columns, str) else tuple(columns or ())
    if given == ("messages",) or (not given and _has(first, "messages") and not _has(first, "chosen")):
        if phase == 2:
            hint = "use phase 1 or 3 for chats"
            raise DataError(f"{first.name} has messages, and phase 2 needs {', '.join(PREFERENCES)}", hint=hint)
        if not tokenizer.chat_template:
            hint = "use the model's instruction-tuned tokenizer, or pass a tokenizer whose chat_template is set"
            raise DataError(f"{first.name} has messages, and {tokenizer.name} has no chat template", hint=hint)
        return Chats(tokenizer, phase)
    needed = PREFERENCES[: {1: 2, 2: 3, 3: 1}[phase]]
    if 0 < len(given) < len(needed):
        raise DataError(
            f"phase {phase} needs a column for each of: {', '.join(needed)}", evidence=f"columns={columns!r}"
        )
    formats = {source.format for source in files.train + files.valid}
    sparse, cells = formats <= {"json", "jsonl"}, bool(formats & {"csv", "tsv"})
    return Exchanges("", (given or needed)[: len(needed)], phase, end_token, sparse, cells)


def _has(source: base.Source, column: str) -> bool:
    if "json" not in source.format:
        return column in (name.strip().lower() for name in registry.columns(source))
    # Each row of JSON has its own columns, and the first may be one to skip.
    rows = registry.open_reader(registry.pieces(source, source.size)[0], (), [column], skip=lambda _: None)
    return any(row[column] is not None for _, row in itertools.islice(rows, 20))


def _application_data() -> str:
    """`local/jsonfile` is the folder `data` of DeepSpeed-Chat's checkout, which the script lies somewhere in."""
    package = [Path(each).parent for each in getattr(sys.modules.get("dschat"), "__path__", ())]
    for folder in (*package, *Path(sys.argv[0]).absolute().parents[:3], Path.cwd()):
        if (folder / "data" / "train.json").is_file():
            return str(folder / "data")
    raise DataError(
        "local/jsonfile means data/train.json and data/eval.json, and they are neither here nor above the script",
        hint="name the folder that holds them instead",
    )
