"""Takes what looks like a secret out of logs, command lines, environment variables and source files.

Each has rules of its own. A log is only read by people, so it may lose too much. The others are used again by
`muster rerun`, where `pad_token = tokenizer.eos_token` has to stay as it is.
"""

import re
from collections.abc import Mapping, Sequence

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
    r"|(?<=://)[^/\s:@]{0,200}:[^/\s@]{1,500}(?=@)|(?<=://)[\w-]{20,200}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)[\w/-]+"
)
# `tokens=512`, `pad_token='<pad>'` and `loss per token: 2.3456` are no secrets. Megatron lists its flags with dots.
_ASSIGNMENTS = re.compile(
    rf"""(?i)((?:{_NAME}["']?\s{{0,40}}(?:[=:]|(?<= )\.{{3,80}})\s{{0,40}}|--[\w-]{{0,30}}{_NAME} )["']?(?:Basic )?)"""
    r"""(?![<\[*.]|Bearer |-?\d+\.\d+(?:e-?\d+)?[mu]?s?(?![\w.-]))[^\s"',;&)}]{6,}"""
)
# A name, and then what is assigned to it: a quoted value, or a bare word.
_SETTING = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{1,80})(?:["']?\]?(?:: str)?[ \t]{0,40}[=:][ \t]{0,40}| {1,8}(?!-))"""
    r"""(?=[bfr]?(?P<quote>["'])(?P<quoted>[^"'\n]{1,2000})(?P=quote)|(?P<bare>[^\s"',;&)}]{1,2000}))"""
)
# A name and its default, as in `os.getenv("HF_TOKEN", "...")` or `add_argument("--api-key", default="...")`.
_DEFAULT = re.compile(
    r"""\b(?:get|getenv|putenv|setdefault|add_argument)\(["'](?P<name>[\w.-]{1,80})["'], ?"""
    r"""(?:type=str, ?)?(?:default=)?["'](?!-)(?P<value>[^"'\n]{1,2000})["']"""
)
# Lines that are secret because of an earlier one: those of a private key, and a task file's `secrets:`.
_KEY_LINES = re.compile(r"(?<=PRIVATE KEY-----)(?:\r?\n[ \t]*[A-Za-z0-9+/=]+(?=\r?$))+", re.MULTILINE)
_SECRETS_LINES = re.compile(r"(?<=^secrets:)(?:[ \r]*\n[ \t].*)+", re.MULTILINE)
_SECRET_NAME = re.compile(rf"(?i)(?:{_NAME}|passphrase|[_.-](?:pass|pwd?|sig|auth|pat))(?:[_-]\d)?$")
_MAY_BE_SECRET = re.compile(rf"(?i)(?:{_NAME}|(?:^|_)(?:key|pass))$")  # For variables, whatever their value.
_VOCABULARY_TOKEN = re.compile(
    r"(?i)(?:^|[_.-])(?:pad|eos|bos|unk|sep|mask|cls|eod|eot|stop|start|end|special|image|placeholder|class|per|next"
    r"|conversation)[_-]?token$"
)
_NOT_A_SECRET = re.compile(
    r"\$(?:[{(].*|[A-Z_][A-Z\d_]*|[a-z_]+|\d)"  # A shell's variable.
    r"|.*\{[\w.]+\}.*"  # A format string, such as "Bearer {token}".
    r"|[<\[{].*|\*+|(?:~|\.{0,2})/[\w./-]*\.\w+|(?i:true|false|none|null|yes|no|str)|\d{1,5}(?:\.\d+)?"
)
_WANDB_KEY = re.compile(r"[0-9a-f]{40}")
_QUOTES_ITS_TEXT = (".py", ".pyi", ".pyx", ".ipynb", ".json", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")


def is_secret(name: str, value: str) -> bool:
    """Return whether a flag, key or variable of this name seems to hold a secret, when it has this value."""
    if _WANDB_KEY.fullmatch(value) and "wandb" in name.lower():
        return True
    is_key = name.lower().endswith("key") and re.fullmatch(r"(?=.*\d)[\w+/=-]{16,}", value)  # Unlike TEXT_KEY="text".
    has_secret_name = _SECRET_NAME.search(name) or is_key
    return bool(value and has_secret_name and not _VOCABULARY_TOKEN.search(name) and not _NOT_A_SECRET.fullmatch(value))


class Redactor:
    """Replaces secrets with `***`: tokens of known formats, values assigned to names like `api_key`, and known values.

    The known values are those of the variables in `environ` that are named like secrets, or are listed in `secrets`.
    """

    def __init__(self, environ: Mapping[str, str], secrets: Sequence[str] = ()) -> None:
        self._listed = {*secrets, *environ.get(TASK_SECRETS, "").split()}
        likely = [name for name, value in environ.items() if is_secret(name, value) or _MAY_BE_SECRET.search(name)]
        self._known = Secrets([value for name in (*self._listed, *likely) if len(value := environ.get(name, "")) >= 6])

    def __call__(self, text: str) -> str:
        """Redact a log, or any other text."""
        lines = self._known.hide(text).split("\n")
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
        return "\n".join(self._settings(line, bare_values=has_bare_values) for line in text.split("\n"))

    def _settings(self, text: str, *, bare_values: bool) -> str:
        text = _SHAPES.sub(MASK, self._known.hide(text))
        spans = [found.span("value") for found in _DEFAULT.finditer(text) if is_secret(found["name"], found["value"])]
        for found in _SETTING.finditer(text):
            group = "quoted" if found["quoted"] else "bare"
            # Only a flag is separated from its value by nothing but spaces.
            is_assigned = found["name"].startswith("--") or re.search("[=:]", found[0])
            if is_assigned and (bare_values or group == "quoted") and is_secret(found["name"], found[group]):
                spans.append(found.span(group))
        parts, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                parts += [text[done:start], MASK]
                done = end
        return "".join([*parts, text[done:]])
