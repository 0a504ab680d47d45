"""`Saver`, which decides when to save or take a snapshot, and what to resume from."""

import numbers
import os
import socket
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any, TypeVar

import muster
from muster import formatting
from muster.checkpoint.errors import CheckpointError, Unusable
from muster.checkpoint.group import Group, Hosts
from muster.checkpoint.loading import Reader
from muster.checkpoint.parts import VERSION, Checkpoint, Contents, order_of
from muster.checkpoint.saves.directory import NOT_FINITE, folder_of
from muster.checkpoint.saves.saves import Saves
from muster.checkpoint.saves.storage import StorageFailure
from muster.checkpoint.snapshots.agent_link import AgentLink, progress_page
from muster.checkpoint.snapshots.snapshots import Snapshots
from muster.checkpoint.state.state import State
from muster.data.distributed import notice_on_rank_zero

_AnySaver = TypeVar("_AnySaver", bound="Saver")


class Saver:
    """Saves a training script's state, and resumes from it.

    Create it on every rank, after `init_process_group`, and call each method on every rank. Besides `state`, it stores
    each rank's random generators. On the same layout, training resumes bit for bit. On another number of ranks, or
    between DDP and FSDP2, the state is resharded.

    Args:
        directory: Where saves go: a folder, a bucket mount, or a URL such as `s3://bucket/run`.
        state: The objects to store, by name: modules, optimizers, schedulers, a `muster.data.Loader`, and anything
            else with `state_dict` and `load_state_dict`.
        save_every: The steps between saves. With None, only `save` and a request to stop write one.
        snapshot_every: The steps between snapshots, or 0 for none. With None, they are as frequent as is possible for
            under 2% of the training time. There are snapshots only under Muster's launcher.
        keep: How many saves to keep.

    Raises:
        CheckpointError: An argument is wrong, or `save_every` is given and the directory cannot be written.

    Example:
        ```python
        from muster import checkpoint

        state = {"model": model, "optimizer": optimizer, "loader": loader}
        with checkpoint.Saver("out/checkpoints", state, save_every=500) as saver:
            for step in range(saver.load(), steps):
                train_one_step()
                if saver.step(step + 1):
                    break
            saver.save()
        ```
    """

    def __init__(
        self,
        directory: "str | os.PathLike[str]",
        state: Mapping[str, Any],
        *,
        save_every: int | None = None,
        snapshot_every: int | None = None,
        keep: int = 2,
    ) -> None:
        self._save_every = None if save_every is None else _whole_number("save_every", save_every, 1)
        snapshot_every = None if snapshot_every is None else _whole_number("snapshot_every", snapshot_every, 0)
        self._group, agent = Group(), AgentLink.connect()
        self._state = State(state, self._group)
        hosts = Hosts(self._group, agent.address if agent else socket.gethostname())
        self._saves = Saves(directory, _whole_number("keep", keep, 1), self._group, hosts)
        if save_every and muster.attempt() == 1:  # A disk that is full for a while must not prevent a restart.
            self._saves.check_writable()
        self._snapshots = Snapshots(self._saves.directory.storage.location, snapshot_every, agent, self._group, hosts)
        self._step = 0
        self._saved_step: int | None = None
        self._generation = 0  # It is taken at the first step, so a script that only loads disturbs no running job.
        self._has_loaded = self._is_closed = False
        self._reports = 0
        self._has_stepped = self._has_called_save = False

    def __enter__(self: _AnySaver) -> _AnySaver:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # After an error the other ranks may never come. Python still lets a save finish before it exits.
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()

    def load(self) -> int:
        """Load the newest snapshot or save into the state. One that is damaged is skipped, with a notice.

        Returns:
            The number of steps that are already done, which is 0 for a new run.

        Raises:
            CheckpointError: The checkpoint does not fit the state, or there are saves and every one is damaged.

        Example:
            ```python
            first_step = saver.load()
            ```
        """
        self._finish_save(is_needed=False)
        self._has_loaded = True
        saves = self._saves.find()
        loaded = self._load_newest([*saves, *self._snapshots.find(self._saves.newest_generation())])
        if loaded is None:
            self._snapshots.start_from(0, None)
            return 0
        self._step = int(loaded.manifest["step"])
        if key := loaded.manifest.get(NOT_FINITE):
            finite = [save for save in saves if not (save.damage or save.manifest.get(NOT_FINITE))]
            newest = max(finite, key=lambda save: order_of(save.manifest), default=None)
            advice = f"; to resume from {newest.name}, delete the saves after it" if newest else ""
            notice_on_rank_zero(f"warning: resuming from {loaded.name}, in which {key} is not finite{advice}")
        self._snapshots.start_from(self._step, order_of(loaded.manifest) if loaded.is_snapshot else None)
        if not loaded.is_snapshot or any(_is_save_of(save, loaded) for save in saves):
            self._saved_step = self._step
        elif self._save_every:  # The fault may have cut short the save that was due.
            last_saved = max((save.manifest["step"] for save in saves), default=0)
            if self._step // self._save_every > last_saved // self._save_every:
                self._start_save()
        return self._step

    def step(self, step: int) -> bool:
        """Report that a step is done, and take a snapshot or start a save if one is due.

        Call this once per step, after the optimizer and the scheduler have stepped. It calls `muster.should_stop`, and
        `muster.progress` unless the script does.

        Args:
            step: The number of steps that are now done. It must rise with each call.

        Returns:
            True once the job has been asked to stop. This step has then been saved, and the script should exit.

        Raises:
            CheckpointError: The step has not risen, or the job was asked to stop and the save failed.

        Example:
            ```python
            if saver.step(step + 1):
                break
            ```
        """
        if _whole_number("step", step, 0) <= self._step:
            hint = "pass the number of steps that are done, over all epochs, and start from what load() returns"
            raise CheckpointError(f"step({step}) was called when step {self._step} had been reached", hint=hint)
        self._step, self._has_stepped = int(step), True
        self._report_progress()
        self._begin()
        must_stop = muster.should_stop()
        if not self._saves.is_writing:
            self._snapshots.release_unneeded()
        if must_stop or (self._save_every and self._step % self._save_every == 0):
            self.save(wait=must_stop)
        elif self._snapshots.is_due(self._step):
            self._copy_to_memory()
        return must_stop

    def save(self, *, wait: bool = False) -> None:
        """Start a save of the step that was last reported or loaded, unless that step has been saved.

        The state is copied first, so training can go on at once. A save that fails in the background gives a warning.

        Args:
            wait: Whether to wait until the save is committed.

        Raises:
            CheckpointError: `wait` is true, and the save failed.

        Example:
            ```python
            saver.save(wait=True)
            ```
        """
        if self._saved_step != self._step:
            self._start_save()
        elif self._has_called_save and not self._has_stepped:
            notice_on_rank_zero(
                f"warning: nothing is saved in {self._saves.directory.name}, which already has step {self._step}; "
                "call this Saver's step() before save()"
            )
        elif changed := self._state.changed_since_capture():
            notice_on_rank_zero(
                f"warning: step {self._step} is already saved, without the later change to "
                f"{formatting.listing(changed)}; make such changes before this Saver's step()"
            )
        self._has_called_save = True
        if wait:
            self._finish_save(is_needed=True)

    def close(self) -> None:
        """Wait for a save that is under way, and free what is no longer needed. The end of a `with` block calls this.

        It starts no save. Call it before `destroy_process_group`.

        Raises:
            CheckpointError: The last save failed.

        Example:
            ```python
            saver.close()
            ```
        """
        if not self._is_closed:
            self._finish_save(is_needed=True)
            self._is_closed = True
            self._snapshots.close(is_saved=self._saved_step == self._step)
            self._saves.close()
            self._group.close()

    def _describe(self) -> dict[str, Any]:
        """Return more fields for the manifest. The recipes record their settings here."""
        return {}

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Load one checkpoint into the state, or raise `Unusable`. The recipes check their settings here."""
        if checkpoint.manifest["version"] < VERSION:
            hint = "resume it with the recipe that wrote it, or use another directory"
            raise CheckpointError(f"{checkpoint.name} was written by a recipe of an earlier Muster", hint=hint)
        self._state.restore(self._reader(checkpoint))

    def _reader(self, checkpoint: Checkpoint) -> Reader:
        return Reader(checkpoint, self._group, lambda: self._report_progress(checkpoint.manifest["step"]))

    def _load_newest(self, found: list[Checkpoint]) -> Checkpoint | None:
        for each in sorted(found, key=lambda each: (order_of(each.manifest), each.is_snapshot), reverse=True):
            try:
                if each.damage:
                    raise Unusable(each.damage)
                self._restore(each)
                return each
            except Unusable as damage:
                what = each.name if each.is_snapshot else f"the damaged checkpoint {each.name}"
                notice_on_rank_zero(f"skipping {what}: {damage}")
                if not each.is_snapshot:
                    self._saves.unusable.add(folder_of(each.manifest["step"]))
            except StorageFailure as failure:
                raise CheckpointError(
                    f"cannot read {each.name}: {failure}", hint="start again when it can be read"
                ) from None
        if any(not each.is_snapshot for each in found):
            raise CheckpointError(
                f"every checkpoint in {self._saves.directory.name} is damaged",
                hint="restore one from a copy; or move that directory away, to train from the start",
            )
        return None

    def _start_save(self) -> None:
        self._begin()
        self._finish_save(is_needed=False)
        manifest, live, copy = self._copy_to_memory()
        self._snapshots.being_saved, self._saved_step = order_of(manifest), self._step
        self._saves.start(manifest, live if copy is None else copy)
        if copy is None:  # Memory is short, so the tensors must stay as they are until they are written.
            self._saves.wait_until_written()

    def _begin(self) -> None:
        """Take the directory over, before the first snapshot or save."""
        if self._is_closed:
            raise CheckpointError("this Saver has been closed", hint="use it inside its `with` block")
        if self._generation:
            return
        if len(steps := set(self._group.gather(self._step))) > 1:
            raise CheckpointError(
                f"the ranks have reported different steps, from {min(steps)} to {max(steps)}",
                hint="pass the same number to step() on every rank",
            )
        if not self._has_loaded and self._saves.find():
            raise CheckpointError(
                f"{self._saves.directory.name} already holds checkpoints, which new ones would replace",
                hint="call load() first to resume from them, or use another directory",
            )
        self._generation = self._saves.take_over()
        self._snapshots.begin(self._generation)

    def _copy_to_memory(self) -> tuple[dict[str, Any], Contents, Contents | None]:
        """Return this step's manifest, this rank's live tensors, and their copy if memory allowed one."""
        began, live = time.perf_counter(), self._state.capture()
        manifest = {"version": VERSION, "step": self._step, "generation": self._generation, "ranks": self._group.size}
        manifest |= self._describe()
        saves = self._saves
        header = {"manifest": manifest, "directory": saves.directory.storage.location, "is_shared": saves.is_shared}
        return manifest, live, self._snapshots.take(live, header, began)

    def _finish_save(self, *, is_needed: bool) -> None:
        problem = self._saves.finish()
        self._snapshots.release_unneeded()
        if problem:
            self._saved_step = None
            if is_needed:
                hint = "free some space there, and run the same command: it resumes from the previous checkpoint"
                raise CheckpointError(problem, hint=hint)

    def _report_progress(self, step: int | None = None) -> None:
        """Show the step in `muster top`, unless the script has reported its own since the last time."""
        if page := progress_page():
            if page.reports == self._reports:
                muster.progress(self._step if step is None else step)
            self._reports = page.reports


def _is_save_of(save: Checkpoint, snapshot: Checkpoint) -> bool:
    return not save.damage and order_of(save.manifest) == order_of(snapshot.manifest)


def _whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise CheckpointError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)
