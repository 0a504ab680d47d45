"""The example that `make demo` trains, and the losses that it prints."""

import re

from tests.support.harness import ROOT

EXAMPLE = ROOT / "examples" / "byte_gpt.py"


def losses(stdout):
    return [float(loss) for loss in re.findall(r"^step +\d+ +loss (\S+)$", stdout, re.MULTILINE)]
