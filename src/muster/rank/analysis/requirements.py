"""List the packages that are installed in this Python, and compare them with `requirements.txt`."""

from __future__ import annotations

import os
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# Modules whose package on PyPI has another name.
_PACKAGES = {
    "Bio": "biopython",
    "PIL": "pillow",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "flash_attn": "flash-attn",
    "git": "GitPython",
    "google.protobuf": "protobuf",
    "hydra": "hydra-core",
    "megatron": "megatron-core",
    "muster": "muster-train",
    "pkg_resources": "'setuptools<81'",
    "pynvml": "nvidia-ml-py",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}


def package_for(module: str) -> str:
    """Return the name to give `pip install` for a module."""
    top = module.partition(".")[0]
    return _PACKAGES.get(module) or _PACKAGES.get(top, top)


def canonical(name: str) -> str:
    """Normalise a package name, as pip does."""
    return re.sub(r"[-_.]+", "-", name).lower()


def installed() -> dict[str, str]:
    """Return the version of each installed package, by canonical name.

    Versions are taken from the names of the metadata folders. Reading each folder would take a hundred times as long.
    """
    versions: dict[str, str] = {}
    for folder in sys.path:
        try:
            entries = os.listdir(folder)
        except (OSError, TypeError):
            continue
        for entry in entries:
            if found := re.fullmatch(r"([^-]+)(?:-([^-]+))?.*\.(?:dist-info|egg-info|egg-link|egg)", entry):
                versions.setdefault(canonical(found[1]), found[2] or "")
    return versions


def unmet(path: str, versions: dict[str, str], depth: int = 0) -> Iterator[tuple[str, str, str]]:
    """Yield (file and line, requirement, installed version or "") for each requirement in `path` that is not met."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            lines = file.read(1 << 20).split("\n")
    except OSError:
        return
    for number, line in enumerate(lines, 1):
        text = re.sub(r"(^|\s)#.*|\s--?[a-z].*=.*|\\$", "", line.strip()).strip()
        if included := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.+)", text):
            if depth < 5:
                yield from unmet(os.path.join(os.path.dirname(path), included[1]), versions, depth + 1)
        elif (found := re.match(r"([A-Za-z0-9][\w.-]*)\s*(?=$|[\[<>=!~;@(])", text)) and not text.endswith(".whl"):
            version = versions.get(canonical(found[1]))
            if not _is_met(text, version):
                yield f"{path}:{number}", text.partition("@")[0].partition(";")[0].strip(), version or ""


def _is_met(text: str, version: str | None) -> bool:
    if version is not None and not re.search(r"[<>=]", text):
        return True
    parser = _requirement_class()
    if parser is None:  # without `packaging`, markers and versions cannot be evaluated
        return version is not None or ";" in text
    try:
        requirement = parser(text)
        if requirement.marker and not requirement.marker.evaluate():
            return True
        return version is not None and (not version or requirement.specifier.contains(version, prereleases=True))
    except ValueError:
        return True


def _requirement_class() -> Any:
    for name in ("packaging.requirements", "pip._vendor.packaging.requirements"):
        try:
            return __import__(name, fromlist=["Requirement"]).Requirement
        except ImportError:
            continue
    return None
