"""Find a tokenizer's files and settings. No tokenizer is loaded here, so that reopening a corpus stays quick."""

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
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
CONFIGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *_TEMPLATE_FILES.values(),
    "config.json",
)
_SWITCHES = ("add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case")
_HINT = "pass a model on the Hub, a directory, a tokenizer.json, GPT-2's vocab.json or a sentencepiece .model"


class Spec(NamedTuple):
    """Everything needed to load a tokenizer in another process."""

    name: str
    kind: str  # a kind in `_LAYOUTS`, "null" (the text is ids) or "object" (a pickled transformers tokenizer)
    paths: tuple[str, ...]
    config: dict[str, Any]  # the special tokens, `_SWITCHES`, and any other setting that affects ids
    chat_template: str = ""
    content: bytes = b""  # a serialized tokenizer object, which has no `paths`
    tool_template: str = ""  # the chat template for rows with tools, if the model has a separate one
    template_tokens: tuple[tuple[str, str], ...] = ()  # special tokens beyond `SPECIAL` that a template may name

    def record(self) -> dict[str, Any]:
        """Return the manifest's entry for this tokenizer.

        Its `digest` covers everything that affects ids, and its `source` is the argument with which `find` locates it
        again.
        """
        content = [
            self.kind,
            checksums.cached_sha256s(self.paths),
            hashlib.sha256(self.content).hexdigest(),
            self.config,
        ]
        source = list(self.paths) if self.kind == "bpe" and os.path.isfile(self.name) else self.name
        return {"name": self.name, "source": source if self.paths else None, "digest": entries.fingerprint_of(content)}

    def definition(self) -> str:
        """Return the text of the tokenizer's `tokenizer.json`."""
        return (self.content or Path(self.paths[0]).read_bytes()).decode("utf-8-sig")

    def configured(self, **changes: Any) -> "Spec":
        """Return a copy with some settings changed."""
        return self._replace(config=self.config | changes)


def find(tokenizer: Any) -> Spec:
    """Return the spec of a tokenizer, downloading its files if it is on the Hub.

    `tokenizer` is a name, a path, a pair of vocabulary and merges files, or an object from `transformers` or
    `tokenizers`.
    """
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
        return _from_directory(str(path), path)
    if path.is_file():
        return _from_file(path)
    local = name.endswith((".json", ".model", ".txt")) or os.path.lexists(path)
    if local or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name):
        raise DataError(f"no such tokenizer: {name}", hint=_HINT)
    return _from_directory(name, hub.fetch(name, [names for _, names in _LAYOUTS], CONFIGS))


def null(vocabulary_size: int) -> Spec:
    """Return the spec of Megatron's NullTokenizer."""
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


def _from_directory(name: str, directory: Path) -> Spec:
    for kind, names in _LAYOUTS:
        if all((directory / each).is_file() for each in names):
            return _from_files(name, kind, [directory / each for each in names])
    if len(models := list(directory.glob("*.model"))) == 1:
        return _from_files(name, "sentencepiece", models)
    raise DataError(f"{name} holds no tokenizer", hint=_HINT)


def _from_files(name: str, kind: str, paths: list[Path]) -> Spec:
    for path in paths:
        if not path.is_file():
            raise DataError(f"no such tokenizer file: {path}", hint=_HINT)
    directory = paths[0].parent
    main = _read_json(directory / "tokenizer_config.json")
    # As in transformers, special_tokens_map.json overrides the config only if the config is in the older format.
    older = {} if "added_tokens_decoder" in main else _read_json(directory / "special_tokens_map.json")
    merged = main | older
    try:
        return _configured(Spec(name, kind, tuple(map(str, paths)), {}), merged, directory)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataError(
            f"{directory / 'tokenizer_config.json'} is not in the format that transformers writes",
            hint="fix it, or fetch the tokenizer again",
        ) from None


def _configured(spec: Spec, merged: dict[str, Any], directory: Path) -> Spec:
    config = {key: _content(merged[key]) for key in (*SPECIAL, *_SWITCHES) if key in merged}
    if spec.kind != "json":
        added = {_content(token): int(number) for number, token in merged.get("added_tokens_decoder", {}).items()}
        config["added"] = _read_json(directory / "added_tokens.json") | added
    given = merged.get("chat_template") or ""
    templates = {each["name"]: each["template"] for each in given} if isinstance(given, list) else {"default": given}
    for name, file in _TEMPLATE_FILES.items():
        if (directory / file).is_file():
            templates[name] = (directory / file).read_text("utf-8-sig", "replace")
    return _with_templates(spec._replace(config=config), templates)


def _with_templates(spec: Spec, templates: dict[str, str]) -> Spec:
    return spec._replace(chat_template=templates.get("default", ""), tool_template=templates.get("tool_use", ""))


def _from_object(tokenizer: Any) -> Spec:
    name = str(getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__)
    config = {key: str(token) for key in SPECIAL if (token := getattr(tokenizer, key, None))}
    template = getattr(tokenizer, "chat_template", None) or ""
    named = getattr(tokenizer, "special_tokens_map", {}).items()
    others = tuple((role, token) for role, token in named if role not in SPECIAL and isinstance(token, str))
    spec = Spec(name, "json", (), config, template_tokens=others)
    spec = _with_templates(spec, template if isinstance(template, dict) else {"default": template})
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if hasattr(backend, "to_str"):
        # transformers leaves its last call's truncation and padding in the backend. They must not change the digest.
        text = re.sub(r'"truncation":.*?,"added_tokens":', '"added_tokens":', backend.to_str(), count=1)
        return spec._replace(content=text.encode())
    if hasattr(tokenizer, "convert_tokens_to_ids"):
        return spec._replace(kind="object", content=pickle.dumps(tokenizer))
    raise DataError(f"{tokenizer!r} is not a tokenizer", hint=_HINT)


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"cannot read {path}: {error}", hint="fix it, or fetch the tokenizer again") from None
