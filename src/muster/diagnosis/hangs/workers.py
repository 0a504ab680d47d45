"""Picks and describes the child processes of a stalled rank, such as its DataLoader workers."""

from muster import formatting
from muster.diagnosis import failures, tracebacks
from muster.protocol.stacks import Frame, Stack, Worker

_WAITS_FOR_A_CHILD = ("/subprocess.py", "/multiprocessing/", "/concurrent/futures/", "/utils/data/dataloader.py")
_WAITING_CALLS = ("os.wait", "os.system(", "os.popen(")
# A worker that has nothing to do waits for its next task in one of these.
_WORKER_LOOPS = ("_worker_loop", "worker", "_process_worker")
_MOST_WORKERS = 3


def has_died(worker: Worker) -> bool:
    """Return whether the worker has exited or raised."""
    return worker.status is not None or worker.error is not None


def frames_since_fork(worker: Worker) -> tuple[Frame, ...]:
    """Return a worker's stack without the frames that it inherited from its parent."""
    frames = worker.frames
    starts = [at for at, frame in enumerate(frames) if frame.function == "_bootstrap" and "process.py" in frame.file]
    return frames[starts[-1] + 1 :] if starts else frames


def of_interest(stack: Stack) -> list[Worker]:
    """Return the rank's workers that have died or are stopped, and those that the rank may be waiting for."""
    is_waiting = any(part in frame.file for frame in stack.frames[-8:] for part in _WAITS_FOR_A_CHILD)
    is_waiting |= bool(stack.frames) and any(call in stack.frames[-1].source for call in _WAITING_CALLS)
    dead = [each for each in stack.workers if has_died(each)]
    stopped = [each for each in stack.workers if each.state in ("T", "D") and not has_died(each)]
    at_work = [each for each in stack.workers if each not in dead + stopped and not _is_idle(each)]
    in_user_code = [each for each in at_work if any(map(tracebacks.is_user_code, frames_since_fork(each)))]
    awaited = in_user_code or (at_work if is_waiting else [])
    return [*dead, *stopped, *awaited][:_MOST_WORKERS]


def describe(worker: Worker, folder: str) -> str:
    """Say where a worker is, or how it died."""
    frames = worker.error.frames if worker.error else frames_since_fork(worker)
    frame = tracebacks.user_frame(frames)
    where = f"{tracebacks.location(frame, folder)} in {frame.function}" if frame else ""
    is_loader = any(each.function == "_worker_loop" for each in frames)
    name = failures.worker_name(worker, is_loader=is_loader)
    if has_died(worker):
        detail = f" at {where}: {formatting.shorten(tracebacks.summary(worker.error), 200)}" if worker.error else ""
        return f"{name} {failures.worker_ending(worker)} {formatting.duration(worker.age)} ago{detail}"
    verb = {"T": "is stopped", "D": "is blocked in the kernel", "R": "runs"}.get(worker.state, "sleeps")
    return f"{name} {verb} in {where}" if where else f"{name} {verb}"


def _is_idle(worker: Worker) -> bool:
    frames = frames_since_fork(worker)
    if frames and frames[-1].file.endswith(("/resource_tracker.py", "/forkserver.py")):
        return True
    loops = [
        at for at, frame in enumerate(frames) if frame.function in _WORKER_LOOPS and not tracebacks.is_user_code(frame)
    ]
    return bool(loops) and any(frame.file.endswith("/queues.py") for frame in frames[loops[0] + 1 : loops[0] + 2])
