"""Detects that a rank failed to read a file because another rank was still writing it.

The usual case is a checkpoint that rank 0 saves and the others load, with no barrier in between.
"""

import os
import re
from collections.abc import Mapping

from muster import formatting
from muster.diagnosis import tracebacks
from muster.protocol.stacks import Error, Stack
from muster.protocol.verdict import Cause

_BARRIER = "add a barrier between the save and the load"
_LOG = r"\.(log|txt|jsonl|csv|out|err|wandb)$|tfevents"  # Logs stay open for a whole run, often beside the checkpoints.
_TEMPORARY = r"te?mp|part|incomplete|download|new|^\.\w*\d"
_CHECKPOINT = rf"\.(pth?|bin|ckpt|safetensors|distcp|metadata|json|pkl|np[yz]|arrow|idx)$|{_TEMPORARY}"


def explain(cause: Cause, error: Error, others: Mapping[int, Stack], folder: str) -> Cause:
    """Add what the other ranks' stacks show to `cause`.

    Only a file that is open for writing proves a race. The weaker signs give a hint that begins with "if".
    """
    if not error.files or cause.kind != "exception":  # A load that runs out of memory is not a race.
        return cause
    for rank, stack in others.items():
        for path in stack.writing:
            if any(_is_part_of(path, file.path, is_saving=stack.saving) for file in error.files):
                line = f"Rank {rank} was still writing {_relative(path, folder)}{_where(stack, folder)}."
                return cause._replace(evidence=(*cause.evidence, line), hint=_BARRIER, transient=True)
    if cause.hint:  # That hint rests on the exception itself, and the ones below are only guesses.
        return cause
    if saving := [rank for rank, stack in others.items() if stack.saving and not stack.silent]:
        verb = "were" if saving[1:] else "was"
        line = f"{formatting.ranks(saving).capitalize()} {verb} still saving{_where(others[saving[0]], folder)}."
        return cause._replace(evidence=(*cause.evidence, line), hint=f"if that is the same file, {_BARRIER}")
    if fresh := [file.path for file in error.files if file.is_fresh]:
        line = f"{_relative(fresh[0], folder)} had been written only a moment before."
        return cause._replace(evidence=(*cause.evidence, line), hint=f"if another rank writes it, {_BARRIER}")
    if error.type == "FileNotFoundError" and any(_is_earlier(each, error) for each in others.values()):
        return cause._replace(hint=f"if another rank is to write that file, {_BARRIER}")
    return cause


def _is_part_of(written: str, wanted: str, *, is_saving: bool) -> bool:
    """Return whether the file being written will become the wanted path, or a part of it.

    A file is often written under a longer name and then renamed, and a checkpoint may be a directory.
    """
    if written == wanted:
        return True
    rest = written.removeprefix(wanted)
    if not written.startswith(wanted) or rest[0] not in f"._-{os.sep}" or re.search(_LOG, rest):
        return False
    return is_saving or bool(re.search(_CHECKPOINT if rest[0] == os.sep else _TEMPORARY, rest))


def _is_earlier(stack: Stack, error: Error) -> bool:
    """Return whether the stack is of a rank that is not blocked, and has not yet reached the failing line."""
    if stack.blocked or stack.rendezvous or stack.gave_up:
        return False
    for theirs, ours in zip(stack.frames, error.frames, strict=False):
        if theirs.line != ours.line:
            return theirs.file == ours.file and theirs.line < ours.line
    return False


def _where(stack: Stack, folder: str) -> str:
    frames = stack.frames
    # The line that calls into a library says more than a callback that the library has called.
    first_in_library = next((at for at in range(1, len(frames)) if "-packages/" in frames[at].file), len(frames))
    frame = (
        tracebacks.user_frame(frames[:first_in_library] if tracebacks.is_user_code(frames[0]) else frames)
        if frames
        else None
    )
    return f", at {tracebacks.location(frame, folder)}" if frame else ""


def _relative(path: str, folder: str) -> str:
    return path.removeprefix(folder.rstrip("/") + "/")
