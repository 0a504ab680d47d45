"""The oldest versions of the libraries that the recipes work with. The `train` extra in pyproject.toml has the same."""

import contextlib
import importlib.metadata
import re

OLDEST = {"torch": "2.8", "transformers": "5.0", "peft": "0.18"}


def require_recent_libraries() -> None:
    """Exit with a message if a library is too old, before it fails on some import that it lacks."""
    too_old = []
    for name, oldest in OLDEST.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if _release(version := importlib.metadata.version(name)) < _release(oldest):
                too_old.append(f"{name} {oldest} or newer, and this is {version}")
    if too_old:
        raise SystemExit(
            f"muster: error: the recipes need {'; and '.join(too_old)}\n"
            "  hint: use an environment of their own, since a newer torch breaks what was compiled against this one"
        )


def _release(version: str) -> list[int]:
    """Only two numbers count, so that a vendor's 2.8.0a0 passes for 2.8."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
