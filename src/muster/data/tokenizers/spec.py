"""Which tokenizer is meant. Nothing is loaded here, so that reopening a corpus stays quick."""

import hashlib
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any, NamedTuple

from muster.data.cache import checksums, entries
from muster.data.errors import DataError
from muster.data.tokenizers import hub

SPECIAL = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_LAYOUTS = (
    ("json", ("tokenizer.json",)),
    ("bpe", ("vocab.json", "merges.txt")),
    ("bpe", ("gpt2-vocab.json", "gpt2-merges.txt")),
    ("bpe", ("encoder.json", "vocab.bpe")),
    ("sentencepiece", ("tokenizer.model",)),
    ("sentencepiece", ("spiece.model",)),
    ("wordpiece", ("vocab.txt",)),
)
_CONFIGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "config.json",
)
_SWITCHES = ("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case")
_KINDS = "name a model on the hub, a folder, a tokenizer.json, GPT-2's vocab.json or a sentencepiece .model"


class Spec(NamedTuple):
    name: str
    kind: str  # one of `_LAYOUTS`, or null (the text is ids), or object (a pickled transformers tokenizer)
    paths: tuple[str, ...]
    config: dict[str, Any]  # the special tokens, `_SWITCHES`, and what else decides ids
    chat_template: str = ""
    content: bytes = b""  # in place of `paths`

    def record(self) -> dict[str, Any]:
        """`digest` covers all that decides a corpus's ids, and `source` is what `find` takes to load it again."""
        content = [self.kind, checksums.of_all(self.paths), hashlib.sha256(self.content).hexdigest(), self.config]
        source = list(self.paths) if self.kind == "bpe" and os.path.isfile(self.name) else self.name
        return {"name": self.name, "source": source if self.paths else None, "digest": entries.fingerprint_of(content)}

    def definition(self) -> str:
        """The text of a `tokenizer.json`."""
        return (self.content or Path(self.paths[0]).read_bytes()).decode("utf-8-sig")

    def configured(self, **changes: Any) -> "Spec":
        return self._replace(config=self.config | changes)


def find(tokenizer: Any) -> Spec:
    """From a name, a path, a pair of vocabulary and merges, or a tokenizer of `transformers` or `tokenizers`."""
    if isinstance(tokenizer, Spec):
        return tokenizer
    if isinstance(tokenizer, tuple | list) and len(tokenizer) == 2 and all(tokenizer):
        vocabulary, merges = (Path(each).expanduser().absolute() for each in tokenizer)
        return _from_files(str(vocabulary), "bpe", [vocabulary, merges])
    if not isinstance(tokenizer, str | os.PathLike):
        return _from_object(tokenizer)
    name = os.fspath(tokenizer)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and path.is_dir():
        return _from_folder(str(path), path)
    if path.is_file():
        return _from_file(path)
    local = name.endswith((".json", ".model", ".txt")) or os.path.lexists(path)
    if local or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name):
        raise DataError(f"no such tokenizer: {name}", hint=_KINDS)
    return _from_folder(name, hub.fetch(name, [names for _, names in _LAYOUTS], _CONFIGS))


def null(vocabulary_size: int) -> Spec:
    return Spec("NullTokenizer", "null", (), {"size": vocabulary_size})


def _from_file(path: Path) -> Spec:
    if path.suffix.lower() == ".model" or ".model." in path.name:
        return _from_files(str(path), "sentencepiece", [path])
    if path.suffix.lower() == ".txt":
        return _from_files(str(path), "wordpiece", [path])
    merges = "vocab.bpe" if path.name == "encoder.json" else path.name.replace("vocab.json", "merges.txt")
    if merges != path.name:
        return _from_files(str(path), "bpe", [path, path.with_name(merges)])
    return _from_files(str(path), "json", [path])


def _from_folder(name: str, folder: Path) -> Spec:
    for kind, names in _LAYOUTS:
        if all((folder / each).is_file() for each in names):
            return _from_files(name, kind, [folder / each for each in names])
    if len(models := list(folder.glob("*.model"))) == 1:
        return _from_files(name, "sentencepiece", models)
    raise DataError(f"{name} holds no tokenizer", hint=_KINDS)


def _from_files(name: str, kind: str, paths: list[Path]) -> Spec:
    for path in paths:
        if not path.is_file():
            raise DataError(f"no such tokenizer file: {path}", hint=_KINDS)
    folder = paths[0].parent
    main = _read_json(folder / "tokenizer_config.json")
    # As in transformers, the older file has the last word only beside a config of its own age.
    older = {} if "added_tokens_decoder" in main else _read_json(folder / "special_tokens_map.json")
    merged = main | older
    try:
        return _configured(Spec(name, kind, tuple(map(str, paths)), {}), merged, folder)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f"{folder / 'tokenizer_config.json'} is not as transformers writes it",
            hint="mend it, or fetch the tokenizer again",
        ) from None


def _configured(spec: Spec, merged: dict[str, Any], folder: Path) -> Spec:
    config = {key: _content(merged[key]) for key in (*SPECIAL, *_SWITCHES) if key in merged}
    if spec.kind != "json":
        added = {_content(token): int(number) for number, token in merged.get("added_tokens_decoder", {}).items()}
        config["added"] = _read_json(folder / "added_tokens.json") | added
    template = merged.get("chat_template") or ""
    if isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), "")
    if (folder / "chat_template.jinja").is_file():
        template = (folder / "chat_template.jinja").read_text("utf-8-sig", "replace")
    return spec._replace(config=config, chat_template=template)


def _from_object(tokenizer: Any) -> Spec:
    name = str(getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__)
    config = {key: str(token) for key in SPECIAL if (token := getattr(tokenizer, key, None))}
    template = getattr(tokenizer, "chat_template", None) or ""
    template = template.get("default", "") if isinstance(template, dict) else template
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "to_str"):
        # transformers leaves the settings of its last call there, and they must not make it another tokenizer.
        text = re.sub(r'"truncation":.*?,"added_tokens":', '"added_tokens":', backend.to_str(), count=1)
        return Spec(name, "json", (), config, template, text.encode())
    if hasattr(tokenizer, "convert_tokens_to_ids"):
        return Spec(name, "object", (), config, template, pickle.dumps(tokenizer))
    raise DataError(f"{tokenizer!r} is not a tokenizer", hint=_KINDS)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"cannot read {path}: {error}", hint="mend it, or fetch the tokenizer again") from None
