"""Takes what looks like a secret out of text that is about to be shared."""

import re
from collections.abc import Mapping

from muster.agent.output.secrets import Secrets
from muster.job.environment import TASK_SECRETS

_NAME = (
    r"(?:token|secret|passw(?:or)?d|(?:api|access|private|secret|wandb)[_ -]?key|credentials?|authorization|signature)"
)
_SHAPES = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*|^[A-Za-z0-9+/]{64,76}={0,2}$"
    r"|\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abprs]-|wandb_v1_|nvapi-|AIza)[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\beyJ[\w-]{8,}\.[\w.-]{8,}"
    r"|(?<=://)[^/\s:@]{0,200}:[^/\s@]{1,500}(?=@)|(?<=Bearer )[\w.~+/=-]{8,}"
)
# `tokens=512`, `pad_token='<pad>'` and `loss per token: 2.3456` are no secrets. Megatron lists its flags with dots.
_ASSIGNMENTS = re.compile(
    rf"""(?i)((?:{_NAME}["']?\s{{0,40}}(?:[=:]|(?<= )\.{{3,80}})\s{{0,40}}|--[\w-]{{0,30}}{_NAME} )["']?(?:Basic )?)"""
    r"""(?![<\[*.]|Bearer |-?\d+\.\d+(?:e-?\d+)?[mu]?s?(?![\w.-]))[^\s"',;&)}]{6,}"""
)


class Redactor:
    """Replaces secrets with `***`: tokens of known formats, values assigned to names like `api_key`, and known values.

    The known values come from `environ`, because the shell that asks for a report probably has the job's secrets.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        named = environ.get(TASK_SECRETS, "").split()
        likely = [name for name in environ if re.search(rf"(?i)(?:{_NAME}|_key|_pass)$", name)]
        self._known = Secrets([environ.get(name, "") for name in [*named, *likely] if len(environ.get(name, "")) >= 6])

    def __call__(self, text: str) -> str:
        lines = self._known.hide(text).split("\n")
        return "\n".join(_ASSIGNMENTS.sub(r"\1***", _SHAPES.sub("***", line)) for line in lines)
