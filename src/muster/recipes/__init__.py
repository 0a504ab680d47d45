"""Training jobs, each run as a module: `sft`, `reward`, `dpo`, `summarize` and `pretrain`."""

from muster import formatting
from muster.recipes.versions import require_recent_libraries

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise SystemExit(f"muster: error: the recipes need {error.name}: {formatting.install('train')}") from None

require_recent_libraries()
