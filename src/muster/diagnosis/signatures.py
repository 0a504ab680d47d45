"""Known error texts. A fragment counts only on a rank that failed.

The first row that matches wins, so causes stand before the symptoms and wrappers that may quote them. Wording and case
drift between versions: fragments are short, in lower case, and have no space before a colon.
"""

from typing import Literal, NamedTuple

from muster.agent.events import Kind


class Signature(NamedTuple):
    fragments: tuple[str, ...]
    hint: str | None = None
    role: Literal["cause", "lost-peer", "timeout"] = "cause"
    kind: Kind | None = None


_LESS_MEMORY = "use a smaller batch, activation checkpointing or sharding"
_BAD_GPU = "this is a hardware fault: take the host out of service, and run on another"

NO_MEGATRON_HELPERS = Signature(
    (
        "failed to compile the c++ dataset helper",
        "c++ dataset helpers module failed",
        "no module named 'megatron.core.datasets.helpers",
        "cannot import name 'helpers' from 'megatron",
        "helpers_cpp.cpython-",  # as make's target, or as a file that will not load
        ": helpers.cpython-",
    ),
    "Megatron's C++ dataset helper could not be built or loaded: add --megatron-helpers, and it needs no compiler",
)

SIGNATURES = (
    Signature(
        ("cuda out of memory", "hip out of memory", "cuda error: out of memory", "outofmemoryerror"),
        f"{_LESS_MEMORY}, and look for other processes on the GPU with nvidia-smi",
        kind="out-of-memory",
    ),
    Signature(
        ("can't allocate memory", "memoryerror:", "std::bad_alloc"),
        "load less on each rank, or start fewer ranks on each host",
        kind="out-of-memory",
    ),
    Signature(
        ("device-side assert triggered",),
        "a token id or label is probably out of range; rerun with --env CUDA_LAUNCH_BLOCKING=1 to get the true line",
    ),
    Signature(
        ("an illegal memory access was encountered",),
        "a kernel bug or a bad GPU; if the same step fails again, rerun with --env CUDA_LAUNCH_BLOCKING=1",
    ),
    Signature(("uncorrectable ecc error", "has fallen off the bus"), _BAD_GPU),
    Signature(
        ("invalid device ordinal",),
        "a rank asked for a GPU that it cannot see: start no more ranks than there are visible GPUs",
    ),
    Signature(
        ("no kernel image is available", "nvidia driver on your system is too old"),
        "install a build of torch that fits this GPU and driver",
    ),
    Signature(("error 802: system not yet initialized",), "start nvidia-fabricmanager, in the driver's version"),
    Signature(
        ("torch not compiled with cuda", "doesn't have nccl built in"),
        "this is a CPU build of torch: install a CUDA build, or use the CPU and the gloo backend",
    ),
    Signature(
        ("no cuda gpus are available", "found no nvidia driver"),
        "check nvidia-smi and CUDA_VISIBLE_DEVICES on that host",
    ),
    Signature(
        ("cannot re-initialize cuda in forked subprocess",),
        "if the script forks workers, start them with 'spawn'; if it does not, try --cold",
    ),
    Signature(
        ("duplicate gpu detected", "multiple ranks are using the same gpu"),
        "call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the first collective",
    ),
    Signature(("no socket interface found",), "NCCL_SOCKET_IFNAME matches no interface on that host: see `ip address`"),
    Signature(("mismatched nccl version",), "install the same build of torch on every host"),
    Signature(
        ("message truncated", "op.preamble.length <= op.nbytes", "received data size doesn't match expected size"),
        "ranks made different collective calls, or with tensors of different sizes; the fault may be on either side",
        kind="mismatch",
    ),
    Signature(
        ("error while creating shared memory segment", "failed to extend /dev/shm", "unable to allocate shared memory"),
        "enlarge or clean /dev/shm (docker run --shm-size)",
    ),
    Signature(("call to ibv_reg_mr",), "raise the limit on locked memory (ulimit -l unlimited)"),
    Signature(
        ("remote=[127.0.1.1]",),
        "a host's name resolves to its loopback address: set GLOO_SOCKET_IFNAME to a real interface",
    ),
    Signature(
        ("server socket has failed to listen", "eaddrinuse"),
        "that port is taken: let the script use the MASTER_PORT that it is given",
    ),
    Signature(("ddp expects same model across all ranks",), "build the same model on every rank", kind="mismatch"),
    Signature(
        ("expected to have finished reduction in the prior iteration",),
        "some parameters got no gradient: use them, freeze them, or pass find_unused_parameters=True",
    ),
    Signature(
        ("unexpected bus error", "killed by signal: bus error", "fatal python error: bus error"),
        "/dev/shm is full (docker run --shm-size), or a memory-mapped file shrank or went away",
    ),
    Signature(
        ("no space left on device", "disk quota exceeded", "pytorchstreamwriter failed writing"),
        "free some space or quota, or write elsewhere",
    ),
    Signature(("failed finding central directory",), "that checkpoint was cut short: use the one before it"),
    Signature(("stale file handle",), "another process replaced that file on a network disk: publish files by rename"),
    Signature(
        ("offset must be non-negative and no greater than buffer length",),
        "the .bin file is shorter than its index says: prepare the data again",
    ),
    NO_MEGATRON_HELPERS,
    Signature(
        ("checkpoint being loaded used a dp world size of",),
        "resume on the original number of ranks, or convert the checkpoint",
    ),
    Signature(
        ("unrecognized arguments: --local_rank",),
        "deepspeed's launcher adds --local_rank: accept it in the script, or pass --no_local_rank",
    ),
    Signature(
        (
            "watchdog caught collective operation timeout",
            "due to a collective timeout",
            "ms for recv operation to complete",
            "ms for send operation to complete",
            "seconds waiting for clients",
            "client socket has timed out after",
            "wait timeout after",
            "failed to pass monitoredbarrier",
        ),
        role="timeout",
    ),
    Signature(
        (
            "] connection closed by peer",
            "connection closed by remote peer",
            "remote process exited or there was a network error",
            "got completion from peer",
            "net/ib: got completion",
            "is setting up nccl communicator and retr",
            "connectfullmesh failed",
            "gloo/transport/",
            "failed to recv, got 0 bytes",
            "connection to the c10d store has failed",
            "distnetworkerror",
            "we are taking the entire process down",
        ),
        role="lost-peer",
    ),
    Signature(
        ("watchdog got stuck for",),
        "a CUDA call blocked, or a thread held the GIL; TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC sets the limit",
    ),
    Signature(
        ("unhandled system error", "unhandled cuda error"),
        "rerun with --env NCCL_DEBUG=WARN, and read the first WARN line",
    ),
)


def match(text: str) -> Signature | None:
    text = text.lower().replace(" :", ":")
    return next((row for row in SIGNATURES if any(fragment in text for fragment in row.fragments)), None)
