"""Takes what looks like a secret out of logs, command lines, environment variables and source files.

Each has rules of its own. A log is only read by people, so it may lose too much. The others are used again by
`muster rerun`, where `pad_token = tokenizer.eos_token` has to stay as it is.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from muster.agent.output.secrets import Secrets
from muster.job.environment import TASK_SECRETS

MASK = "***"

_NAME = (
    r"(?:token|secret|passw(?:or)?d|(?:api|access|private|secret|wandb)[_ -]?key|credentials?|authorization|signature)"
)
_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*|^ {0,40}[A-Za-z0-9+/]{64,76}={0,2}(?=\r?$)"
    r"|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_|nvapi-|AIza)"
    r"(?=[\w-]{0,200}?[A-Za-z\d]{12})[\w-]{16,}"  # A name such as hf_hub_download_kwargs has only short parts.
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w.-]{8,}"
    r"|(?<=://)[^/\s:@]{0,200}:[^/\s@]{1,500}(?:@[^/\s@\"',]{1,200}){0,4}(?=@)"
    # A password may hold a slash, but in `host:80/a@b` and `image:1.0/a@b` that starts a path.
    r"|(?<=://)[\w.%+-]{0,200}:(?![\d.]{0,8}/|[${])[^\s@\"',]{1,500}(?=@)"
    r"|(?<=://)[\w-]{20,200}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?:(?<=[?&;]sig=)|(?<=[;\"']AccountKey=)|(?<=;SharedAccessKey=))[\w%+/=]{8,}"  # These are Azure's.
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
)
# `tokens=512`, `pad_token='<pad>'` and `loss per token: 2.3456` are no secrets. Megatron lists its flags with dots.
_ASSIGNMENTS = re.compile(
    rf"""(?i)((?:{_NAME}["']?\s{{0,40}}(?:[=:]|(?<= )\.{{3,80}})\s{{0,40}}|--[\w-]{{0,30}}{_NAME} )["']?(?:Basic )?)"""
    r"""(?![<\[*.]|Bearer |-?\d+\.\d+(?:e-?\d+)?[mu]?s?(?![\w.-]))[^\s"',;&)}]{6,}"""
)
# What follows a name, up to its value. Every repetition is bounded, so that the time is linear in the text's size.
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:["']?\]?[ \t]{0,40}(?P<assigns>[=:])[ \t]{0,40}| {1,8}(?!-))"""
)
# A flag in a list of arguments, as in `["--api-key", "..."]`.
_LISTED_FLAG = re.compile(r"""["'](?P<name>--[\w.-]{1,80})["'],\s{0,80}(?=["'](?!-))""")
# A name and its default, as in `os.getenv("HF_TOKEN", "...")` or `add_argument("--api-key", default="...")`.
_DEFAULT = re.compile(
    r"""\b(?:get|getenv|putenv|setdefault|add_argument)\(\s{0,80}(?:["']-\w["'],\s{0,80})?"""
    r"""["'](?P<name>[\w.-]{1,80})["']"""
    r"""(?:,\s{0,80}(?=["'](?!-))|\) or |(?:[^()]|\([^()]{0,200}\)){0,600}?\bdefault ?= ?)"""
)
# The code that may stand before a string: a type, a parenthesis, `x or`, and a look-up that has it as its default.
_BEFORE_STRING = re.compile(
    r"""(?:(?:(?<=:)|(?<=: ))[\w. |]{1,60}(?:\[[^=:\n]{1,80}\][\w. |]{0,20})?=[ \t]{0,40})?"""
    r"""(?P<parenthesis>\(\s{0,80})?(?:[\w.]{1,80}(?:\([^()\n]{0,200}\)|\[[^\]\n]{0,80}\])?\s{1,80}or\s{1,80}){0,4}"""
    r"""(?:os\.(?:environ\.get|getenv)\(\s{0,80}["']\w{1,80}["'],\s{0,80})?"""
)
_STRING = re.compile(
    r"""\s{0,80}[bfr]?(?:(?P<triple>"{3}|'{3})(?P<lines>(?s:.){1,4000}?)(?P=triple)"""
    r"""|(?P<quote>["'])(?P<line>(?:\\.|(?!(?P=quote))[^\\\n]){1,2000}\\?)(?P=quote))"""
)
# An `&` is part of the value, unless another setting or another command follows it.
_BARE = re.compile(r"""[^\s"',;&)}]{0,2000}(?:&(?![\w.-]{1,80}=)[^\s"',;&)}]{1,200}){0,8}""")
# In YAML, a value without quotes takes the rest of its line. After `|` or `>`, it takes the lines that are indented.
_YAML_SETTING = re.compile(r"(?P<indent>[ -]*)(?P<name>[\w.][\w.-]{0,79}): +(?P<value>[^\s\"'#](?:(?! #)[^\r])*)")
_YAML_BLOCK = re.compile(r"[|>][-+\d]{0,2}")
# Lines that are secret because of an earlier one: those of a private key, and a task file's `secrets:`.
_KEY_LINES = re.compile(r"(?<=PRIVATE KEY-----)(?:\r?\n[ \t]*[A-Za-z0-9+/=]+(?=\r?$))+", re.MULTILINE)
_SECRETS_LINES = re.compile(r"(?<=^secrets:)(?:[ \r]*\n[ \t].*)+", re.MULTILINE)
_SECRET_NAME = re.compile(rf"(?i)(?:{_NAME}|passphrase|[_.-](?:pass|pwd?|sig|auth|pat))(?:[_-]\d)?$")
_MAY_HOLD_SECRET = re.compile(rf"{_SECRET_NAME.pattern}|key$|wandb")  # `is_secret` is false for any other name.
_MAY_BE_SECRET = re.compile(rf"(?i)(?:{_NAME}|(?:^|_)(?:key|pass))$")  # For variables, whatever their value.
# These name a token of the vocabulary, a number of tokens, or a field of the data.
_HARMLESS_NAME = re.compile(
    r"(?i)(?:^|[_.-])(?:(?:pad|eos|bos|unk|sep|mask|cls|eod|eot|stop|start|end|special|image|placeholder|class|per|next"
    r"|conversation|max|min|num|max[_-]new|pool|pooling|first|last|padding)[_-]?token|(?:sort|group|label|text)[_-]key)$"
)
# A random key has a digit, and is not made of words as `input_ids_length_v2` is.
_RANDOM_KEY = re.compile(r"(?=.*\d)(?!(?:(?:[a-z]{1,12}\d{0,3}|\d{1,3})(?:[_/-]|$))+$)[\w+/=-]{16,}")
_NOT_A_SECRET = re.compile(
    r"\$(?:[{(].*|[A-Z_][A-Z\d_]*|[a-z_]+|\d)"  # A shell's variable.
    r"|.*\{[\w.]+\}.*|%s"  # A format string, such as "Bearer {token}".
    rf"|{_YAML_BLOCK.pattern}"
    r"|[<\[{].*|\*+|(?:~|\.{0,2})/[\w./-]*\.\w+|(?i:true|false|none|null|yes|no|str)|\d{1,5}(?:\.\d+)?"
)
_WANDB_KEY = re.compile(r"[0-9a-f]{40}")
_QUOTES_ITS_TEXT = (".py", ".pyi", ".pyx", ".ipynb", ".json", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")


def is_secret(name: str, value: str) -> bool:
    """Return whether a flag, key or variable of this name seems to hold a secret, when it has this value."""
    if _WANDB_KEY.fullmatch(value) and "wandb" in name.lower():
        return True
    is_key = name.lower().endswith("key") and _RANDOM_KEY.fullmatch(value)
    is_suspect = _SECRET_NAME.search(name) or is_key
    return bool(value and is_suspect and not _HARMLESS_NAME.search(name) and not _NOT_A_SECRET.fullmatch(value))


def has_secret_name(variable: str) -> bool:
    """Return whether an environment variable is named like a secret, whatever its value."""
    return bool(_SECRET_NAME.search(variable) or _MAY_BE_SECRET.search(variable)) and not _HARMLESS_NAME.search(
        variable
    )


def secret_variables(environ: Mapping[str, str]) -> set[str]:
    """Return the variables whose values look like secrets. To hide others, such as `INFO`, would garble a log."""
    redact = Redactor(environ)
    return {name for name, value in environ.items() if redact(value) != value or redact.variable(name, value) != value}


class Redactor:
    """Replaces secrets with `***`: tokens of known formats, values assigned to names like `api_key`, and known values.

    The known values are those of the variables in `environ` that are named like secrets, or are listed in `secrets`.
    """

    def __init__(self, environ: Mapping[str, str], secrets: Sequence[str] = ()) -> None:
        self._listed = {*secrets, *environ.get(TASK_SECRETS, "").split()}
        likely = [
            name
            for name, value in environ.items()
            if is_secret(name, value) or (_MAY_BE_SECRET.search(name) and not _HARMLESS_NAME.search(name))
        ]
        self._known = Secrets([value for name in (*self._listed, *likely) if len(value := environ.get(name, "")) >= 6])

    def __call__(self, text: str) -> str:
        """Redact a log, or any other text."""
        text = self._known.hide(text)
        lines = _masked(text, _strings_after(_LISTED_FLAG, text)).split("\n")
        return "\n".join(_ASSIGNMENTS.sub(r"\1***", _SHAPES.sub(MASK, line)) for line in lines)

    def variable(self, name: str, value: str) -> str:
        """Redact an environment variable's value."""
        is_listed = bool(value) and name in self._listed
        return MASK if is_listed or is_secret(name, value) else self._settings(value, bare_values=True)

    def arguments(self, words: Sequence[str]) -> list[str]:
        """Redact a command line, word by word."""
        masked = []
        for before, word in zip(["", *words], words, strict=False):
            name, equals, value = word.partition("=")
            is_shell_code = re.fullmatch(r"-[a-z]{0,3}c", before)  # As in `sh -c "HF_TOKEN=... torchrun train.py"`.
            if before.startswith("-") and "=" not in before and not word.startswith("--") and is_secret(before, word):
                masked.append(MASK)
            elif equals and " " not in name and not is_shell_code and is_secret(name, value):
                masked.append(f"{name}={MASK}")
            else:
                masked.append(self._settings(word, bare_values=True))
        return masked

    def source(self, path: str, text: str) -> str:
        """Redact a file of code or settings. Every line keeps its number."""
        has_bare_values = not path.endswith(_QUOTES_ITS_TEXT)
        text = _KEY_LINES.sub(lambda found: re.sub(r"\S+", MASK, found[0]), text)
        text = _SECRETS_LINES.sub(
            lambda found: re.sub(r"""(?<=\w: )(?!null\b|["']{2})\S[^\r\n]*""", MASK, found[0]), text
        )
        if path.endswith((".yaml", ".yml")):
            text = _masked(text, _yaml_values(text))
        return self._settings(text, bare_values=has_bare_values)

    def _settings(self, text: str, *, bare_values: bool) -> str:
        text = "\n".join(_SHAPES.sub(MASK, self._known.hide(line)) for line in text.split("\n"))
        spans = [*_strings_after(_DEFAULT, text), *_strings_after(_LISTED_FLAG, text)]
        for found in _SETTING.finditer(text):
            name, start = found["name"], found.end()
            # Only a flag is separated from its value by nothing but spaces.
            if not (found["assigns"] or name.startswith("--")) or not _MAY_HOLD_SECRET.search(name):
                continue
            spans += _secret_strings(name, text, start)
            is_in_url = text.endswith(("?", "&"), 0, found.start()) and found["assigns"] == "="
            bare = _BARE.match(text, start) if bare_values or is_in_url else None
            if bare and not _STRING.match(text, start) and is_secret(name, bare[0]):
                spans.append(bare.span())
        return _masked(text, spans)


def _strings_after(names: re.Pattern[str], text: str) -> list[tuple[int, int]]:
    return [span for found in names.finditer(text) for span in _secret_strings(found["name"], text, found.end())]


def _secret_strings(name: str, text: str, start: int) -> Iterator[tuple[int, int]]:
    """Yield the span of the quoted value at `start` if it is a secret, and those of the strings that continue it."""
    before = _BEFORE_STRING.match(text, start)
    assert before
    at, is_in_parentheses, is_found = before.end(), before["parenthesis"], False
    while (string := _STRING.match(text, at)) and (is_in_parentheses or not text[at].isspace()):
        group = "line" if string["line"] else "lines"
        if not (is_found := is_found or is_secret(name, string[group].strip())):
            return
        yield string.span(group)
        at = string.end()


def _yaml_values(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans of the secret values that have no quotes."""
    at, block_name, block_indent = 0, "", 0
    for line in text.split("\n"):
        value = line.strip()
        indent = len(line) - len(line.lstrip())
        if value and indent <= block_indent:
            block_name = ""
        if is_secret(block_name, value):
            yield at + indent, at + indent + len(value)
        elif found := _YAML_SETTING.match(line):
            value, start = found["value"].rstrip(), at + found.start("value")
            if _YAML_BLOCK.fullmatch(value):
                block_name, block_indent = found["name"], len(found["indent"])
            elif is_secret(found["name"], value) and is_secret(found["name"], value.split()[0].rstrip(",}")):
                yield start, start + len(value)
        at += len(line) + 1


def _masked(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Replace each span with the mask. One that covers several lines gets a mask on each."""
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], re.sub(r"\S[^\r\n]*", MASK, text[start:end])]
            done = end
    return "".join([*parts, text[done:]])
