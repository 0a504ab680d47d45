"""Finds the directories that Muster writes to, and checks the paths that a user gives for output."""

import os
import re

from muster.errors import MusterError, UsageError

# pathlib turns `s3://bucket` into `s3:/bucket`. That form counts as a URL only if its scheme is a well-known one.
_URL = r"(?i)((?:[a-z][\w+.-]*::)*[a-z][\w+.-]*(?=://)|(?:s3a?|gs|gcs|az|abfss?|adl|oci|r2|hf|hdfs|https?|file)(?=:/))"


def home() -> str:
    """Return the user's home directory.

    An account with neither HOME nor a name, as in a container, gets a private directory under TMPDIR.
    """
    if not (folder := os.path.expanduser("~")).startswith("~"):
        return folder
    folder = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"muster-home-{os.geteuid()}")
    try:
        os.mkdir(folder, 0o700)
    except FileExistsError:
        if (status := os.lstat(folder)).st_uid != os.geteuid() or status.st_mode & 0o022:
            raise MusterError(f"HOME is not set, and {folder} is not private to you", hint="set HOME") from None
    except OSError:
        pass  # The first write into it reports the error.
    return folder


def in_home(path: str) -> str:
    """Expand `~`. Unlike `os.path.expanduser`, this does so even for a user with no home directory."""
    return home() + path[1:] if path.partition("/")[0] == "~" else os.path.expanduser(path)


def for_output(path: "str | os.PathLike[str]", what: str, error: type[UsageError] = UsageError) -> str:
    """Return the path with `~` expanded. Raise if writing to it would make a local directory by mistake."""
    text = os.fspath(path)
    if found := re.match(_URL, text):  # Only the scheme is shown, because the rest may hold credentials.
        scheme = found[1]
        raise error(
            f"{what} is a URL ({scheme}://...), and Muster writes only to local paths",
            evidence=f"its files would go to a local directory named `{scheme}:`",
            hint="give a path on a disk or on a mounted bucket, and upload the files from there",
        )
    if (expanded := os.path.expanduser(text)).partition("/")[0] == "~":
        raise error(
            f"{what} begins with ~, and this user has no home directory", hint="set HOME, or give the full path"
        )
    return expanded


def home_folder() -> str:
    """Return `MUSTER_HOME`, which holds the runs and what Muster has learned of a program's imports."""
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.abspath(in_home(os.environ.get("MUSTER_HOME") or os.path.join(state, "muster")))


def remove_tree(path: str) -> None:
    """Delete a directory, ignoring errors. This avoids the 10 ms that importing `shutil` takes."""
    try:
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False):
                remove_tree(entry.path)
            else:
                os.unlink(entry.path)
        os.rmdir(path)
    except OSError:
        pass
