"""Make a tokenizer that was given by name tokenize as the transformers object of that name does.

`AutoTokenizer` adds the tokens that only `tokenizer_config.json` lists, and some of its classes replace parts of
`tokenizer.json`. Importing transformers takes seconds, so one process does it, and the result is cached.
"""

import importlib.metadata
import json
from collections.abc import Callable
from pathlib import Path

from muster.data import distributed
from muster.data.cache import checksums, entries
from muster.data.errors import require
from muster.data.tokenizers import encoders, spec
from muster.data.tokenizers.spec import Spec

_ADDED_TOKEN_OPTIONS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def for_chats(found: Spec) -> Spec:
    """Return the spec of what `AutoTokenizer` loads from a tokenizer's files, or else that of the files themselves."""
    if not found.paths:
        return found
    directory = Path(found.paths[0]).parent
    try:
        version = importlib.metadata.version("transformers")
    except importlib.metadata.PackageNotFoundError:
        version = ""

    def load() -> Spec | None:
        try:
            loaded = spec.find(
                require("transformers").AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
            )
        except Exception:  # it may need a library, or code of the model's own
            return None
        return loaded if loaded.kind == "json" and (loaded.chat_template or loaded.tool_template) else None

    # A file of another name is not the one that transformers would load from that directory.
    if found.name == found.paths[0] and Path(found.name).name != "tokenizer.json":
        return for_prompts(found)
    if loaded := version and _cached(found, f"transformers {version}", load):
        return loaded
    reason = "cannot load it" if version else "is not installed"
    distributed.notice_on_rank_zero(
        f"chats follow the files of the tokenizer {found.name}, since transformers {reason}; "
        "for a few models, apply_chat_template gives other tokens"
    )
    return for_prompts(found)


def for_prompts(found: Spec) -> Spec:
    """Return a spec that recognizes every special token in text, including those that only the config lists."""
    if found.kind == "sentencepiece":
        return found.configured(spelled=True)
    config = Path(found.paths[0]).with_name("tokenizer_config.json") if found.paths else None
    if found.kind != "json" or not config or not config.is_file():
        return found

    def add_tokens() -> Spec | None:
        listed = json.loads(config.read_bytes()).get("added_tokens_decoder") or {}
        if not listed:
            return None
        backend = encoders.TokenizersEncoder(found, 1).backend
        present = {token.content for token in backend.get_added_tokens_decoder().values()}
        missing = [
            require("tokenizers").AddedToken(**{key: token[key] for key in _ADDED_TOKEN_OPTIONS if key in token})
            for token in [listed[number] for number in sorted(listed, key=int)]
            if token["content"] not in present
        ]
        backend.add_tokens(missing)
        return found._replace(content=backend.to_str().encode()) if missing else None

    with encoders.library_errors(f"cannot load the tokenizer {found.name}", "fix its files, or fetch them again"):
        return _cached(found, "added tokens", add_tokens) or found


def _cached(found: Spec, how: str, load: Callable[[], Spec | None]) -> Spec | None:
    """Return the result of `load`, calling it only once for the same files."""
    configs = [path for name in spec.CONFIGS if (path := Path(found.paths[0]).parent / name).is_file()]
    digests = checksums.cached_sha256s([*found.paths, *map(str, configs)])

    def save(directory: Path) -> None:
        if loaded := load():
            (directory / "spec.json").write_text(json.dumps(loaded._replace(paths=())._asdict() | {"content": None}))
            (directory / "tokenizer.json").write_bytes(loaded.content)

    target = entries.entry_path("tokenizers", entries.cache_key([how, digests]))
    entry = entries.build_once(target, save, f"the tokenizer {found.name}")
    if not (entry / "spec.json").is_file():
        return None
    saved = json.loads((entry / "spec.json").read_bytes())
    return found._replace(
        kind="json",
        paths=(str(entry / "tokenizer.json"),),
        config=saved["config"],
        chat_template=saved["chat_template"],
        tool_template=saved["tool_template"],
        template_tokens=tuple(map(tuple, saved["template_tokens"])),
    )
