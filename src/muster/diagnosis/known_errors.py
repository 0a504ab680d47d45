"""Known error messages of PyTorch and the libraries below it, each with the hint that the verdict gives for it.

To add an error:

1. Add a `Signature` to `SIGNATURES`. The first row that matches wins, so put a cause above the timeouts, lost
   connections and wrappers at the end, whose messages may quote it.
2. Add the real message to `CAUSES` in `tests/diagnosis/test_known_errors.py`, with a word from its hint. A timeout or a
   lost connection goes in `SYMPTOMS`. That file fails for a row that has no example.

Only the exception or the last lines of stderr of a rank that failed are matched, so a row never affects a healthy job.
A row has the kind "hardware" only if no bug in the script could give its text, because that retires the host.
"""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from muster.protocol.verdict import Kind
from muster.rank.hook import hint_settings

ENLARGE_SHM = "in a pod, the sizeLimit of its emptyDir with `medium: Memory`; in Docker, --shm-size"


class Signature(NamedTuple):
    """One known error.

    Attributes:
        fragments: The error matches if its text contains any of these. Keep them short, because the wording changes
            between versions. Write them in lower case, with no space before a colon.
        hint: What the user should do next.
        role: "cause" if the rank itself is at fault. The other roles are symptoms of a failure on another rank.
        kind: The verdict's `kind`, if it is more specific than "exception" or "signal".
        setting: The environment variable or flag that `hint` recommends. For a name to be seen as set, it must be one
            that `rank/hook/hint_settings.py` or the agent reports.
        hint_if_set: The hint to give when the job already has that setting.
        host_fault: The host is at fault, so a restart should use a spare in its place.
        is_host_memory: The host ran out of memory, not the GPU, so the verdict shows the rank's resident memory.
    """

    fragments: tuple[str, ...]
    hint: str | None = None
    role: Literal["cause", "lost-peer", "timeout"] = "cause"
    kind: Kind | None = None
    setting: str = ""
    hint_if_set: str | None = None
    host_fault: bool = False
    is_host_memory: bool = False

    def choose_hint(self, settings: Collection[str]) -> str | None:
        """Return the hint for a job that already has these settings."""
        return self.hint_if_set if self.setting in settings else self.hint


_LESS_MEMORY = "use a smaller batch, activation checkpointing or sharding"
_BAD_GPU = "this points to a hardware fault: take the host out of service, and run on another"

NO_MEGATRON_HELPERS = Signature(
    (
        "failed to compile the c++ dataset helper",
        "c++ dataset helpers module failed",
        "no module named 'megatron.core.datasets.helpers",
        "cannot import name 'helpers' from 'megatron",
        "helpers_cpp.cpython-",  # It appears as make's target, or as a file that cannot be loaded.
        ": helpers.cpython-",
    ),
    "Megatron's C++ dataset helper could not be built or loaded: add --megatron-helpers, and it needs no compiler",
    setting=hint_settings.MEGATRON_HELPERS,
    hint_if_set="--megatron-helpers does not cover this version of Megatron: install make and g++",
)

# torch's ProcessGroupNCCL.cpp, and its nccl2 backend.
NCCL_TIMEOUT = Signature(
    (
        "watchdog caught collective operation timeout",
        "due to a collective timeout",
        "timed out in blocking wait",
        "nccl operation timed out",
        "collective operation timed out",
        "watchdog detected operation timeout",
    ),
    role="timeout",
)

SIGNATURES = (
    # Hardware faults. They come first, because other errors follow from them.
    # libcudart's cudaErrorECCUncorrectable and cudaErrorNvlinkUncorrectable.
    Signature(("uncorrectable ecc error", "uncorrectable nvlink error"), _BAD_GPU, kind="hardware", host_fault=True),
    # ROCm's runtime, in its handlers of memory faults and of hardware exceptions.
    Signature(
        ("reason: dram ecc failure", "reason: sram ecc failure", ") reason:ecc"),
        _BAD_GPU,
        kind="hardware",
        host_fault=True,
    ),
    # NCCL's net_ib/common.cc, for IBV_EVENT_DEVICE_FATAL.
    Signature(
        ("async fatal event:",),
        "that network adapter has failed: take the host out of service, and run on another",
        kind="hardware",
        host_fault=True,
    ),
    # libcudart's cudaErrorSystemNotReady.
    Signature(
        ("system not yet initialized",),
        "nvidia-fabricmanager is probably not running, or not in the driver's version",
        kind="hardware",
        host_fault=True,
    ),
    # libcudart's cudaErrorSystemDriverMismatch and cudaErrorCompatNotSupportedOnDevice.
    Signature(
        ("system has unsupported display driver", "forward compatibility was attempted on non supported hw"),
        "libcuda does not match the loaded driver: reboot the host if its driver was updated, "
        "or take CUDA's compat libraries off LD_LIBRARY_PATH",
        kind="hardware",
        host_fault=True,
    ),
    # Causes. Most new rows belong in this part.
    Signature(
        (
            "cuda out of memory",
            "hip out of memory",
            "cuda error: out of memory",
            "outofmemoryerror",
            "cublas_status_alloc_failed",  # cuBLAS's cublas_api.h
            "triton error [cuda]: out of memory",  # Triton's nvidia/driver.c
            "cuda failure 'out of memory'",  # NCCL's checks.h
            "cuda failure 2 'out of memory'",  # NCCL's cudawrap.h
        ),
        f"{_LESS_MEMORY}, and look for other processes on the GPU with nvidia-smi",
        kind="out-of-memory",
    ),
    Signature(
        ("can't allocate memory", "memoryerror:", "std::bad_alloc"),
        "load less on each rank, or start fewer ranks on each host",
        kind="out-of-memory",
        is_host_memory=True,
    ),
    Signature(
        ("device-side assert triggered",),
        "a token id or label is probably out of range; rerun with --env CUDA_LAUNCH_BLOCKING=1 to get the true line",
        setting="CUDA_LAUNCH_BLOCKING",
        hint_if_set="a token id or label is probably out of range at that line",
    ),
    Signature(
        ("an illegal memory access was encountered",),
        "probably a kernel bug or a bad GPU; if the same step fails again, rerun with --env CUDA_LAUNCH_BLOCKING=1",
        setting="CUDA_LAUNCH_BLOCKING",
        hint_if_set="probably a bug in the kernel that this line starts, or a bad GPU",
    ),
    # libcudart's errors that either a kernel or the GPU may cause, and the same two from ROCm's runtime.
    Signature(
        (
            "unspecified launch failure",
            "an illegal instruction was encountered",
            "cuda error: misaligned address",
            "hardware stack error",
            "invalid access of peer gpu memory over nvlink",
            "memory access fault by gpu",
            "hw exception by gpu",
        ),
        "a kernel bug or a bad GPU: suspect the kernel if the same step fails again, and the GPU if the same host does",
    ),
    # libcudart's cudaErrorDevicesUnavailable.
    Signature(
        ("is/are busy or unavailable",),
        "another process may hold that GPU in exclusive mode, or the GPU may need a reset: see nvidia-smi on that host",
    ),
    # torch's c10/cuda/CUDAFunctions.cpp, and libcudart's cudaErrorUnknown.
    Signature(
        ("cuda driver initialization failed", "cuda unknown error", "cuda error: unknown error"),
        "if nvidia-smi fails on that host, suspect its driver or a GPU; if not, look for a fork after CUDA was used",
    ),
    # cuBLAS's cublas_api.h.
    Signature(
        ("cublas_status_not_initialized", "cublas_status_execution_failed", "cublas_status_internal_error"),
        "cuBLAS often reports a full GPU, or an earlier kernel's error: rerun with --env CUDA_LAUNCH_BLOCKING=1",
        setting="CUDA_LAUNCH_BLOCKING",
        hint_if_set="the GPU may be full, or cuBLAS may not be the version that torch was built with",
    ),
    # Triton's runtime/errors.py.
    Signature(
        ("out of resource: shared memory",),
        "that Triton kernel needs more shared memory than this GPU has: use smaller blocks or fewer stages",
    ),
    # NCCL's transport/nvls.cc.
    Signature(
        ("failed to bind nvlink sharp",),
        "check nvidia-fabricmanager and the NVSwitches on that host, or do without them: --env NCCL_NVLS_ENABLE=0",
    ),
    # NCCL's net_ib/common.cc. An error of one queue may also come from a bad request, so it proves no fault.
    Signature(
        ("async fatal event on qp", "async fatal event on cq", "communicator encountered a fatal error"),
        "the network adapter on that host reported an error: check it with ibstat and dmesg",
    ),
    # NCCL's misc/ibvwrap.cc.
    Signature(
        ("call to ibv_modify_qp failed",),
        "NCCL could not connect two adapters: check the ports with ibstat, and NCCL_IB_HCA and NCCL_IB_GID_INDEX",
    ),
    Signature(
        ("invalid device ordinal",),
        "a rank asked for a GPU that it cannot see: start no more ranks than there are visible GPUs",
    ),
    Signature(
        ("no kernel image is available", "nvidia driver on your system is too old"),
        "install a build of torch that fits this GPU and driver",
    ),
    Signature(
        ("torch not compiled with cuda", "doesn't have nccl built in"),
        "this is a CPU build of torch: install a CUDA build, or use the CPU and the gloo backend",
    ),
    Signature(
        ("no cuda gpus are available", "found no nvidia driver", "no cuda-capable device is detected"),
        "check nvidia-smi and CUDA_VISIBLE_DEVICES on that host",
    ),
    # The same check of torch, in its build for ROCm.
    Signature(
        ("no hip gpus are available",), "check rocm-smi, HIP_VISIBLE_DEVICES and access to /dev/kfd on that host"
    ),
    Signature(
        ("cannot re-initialize cuda in forked subprocess",),
        "if the script forks workers, start them with 'spawn'; if it does not, try --cold",
        setting="--cold",
        hint_if_set="the script forked after it had used CUDA: start its workers with 'spawn'",
    ),
    Signature(
        ("duplicate gpu detected", "multiple ranks are using the same gpu"),
        "if the script does not, call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the first collective",
    ),
    Signature(
        ("no socket interface found",),
        "NCCL found no interface to use: name one from `ip address` with --env NCCL_SOCKET_IFNAME=NAME",
        setting="NCCL_SOCKET_IFNAME",
        hint_if_set="NCCL_SOCKET_IFNAME matches no interface on that host: see `ip address`",
    ),
    Signature(("mismatched nccl version",), "install the same build of torch on every host"),
    Signature(
        ("message truncated", "op.preamble.length <= op.nbytes", "received data size doesn't match expected size"),
        "ranks made different collective calls, or with tensors of different sizes; the fault may be on either side",
        kind="mismatch",
    ),
    Signature(
        ("error while creating shared memory segment", "failed to extend /dev/shm", "unable to allocate shared memory"),
        f"/dev/shm is probably too small or full: enlarge or clean it ({ENLARGE_SHM})",
        setting=hint_settings.ENOUGH_SHM,
        hint_if_set="/dev/shm has several GiB free, so look for one very large request, or a limit on memory",
    ),
    Signature(
        ("call to ibv_reg_mr",),
        "the limit on locked memory is probably too low: raise it (ulimit -l unlimited)",
        setting=hint_settings.UNLIMITED_LOCKED_MEMORY,
        hint_if_set="locked memory is unlimited already; the nvidia-peermem module may not be loaded",
    ),
    Signature(
        ("remote=[127.0.1.1]",),
        "a host's name resolves to its loopback address: set GLOO_SOCKET_IFNAME to a real interface",
        setting="GLOO_SOCKET_IFNAME",
        hint_if_set="a host was reached at its loopback address: check GLOO_SOCKET_IFNAME and /etc/hosts on each",
    ),
    Signature(
        ("server socket has failed to listen", "eaddrinuse"),
        "that port is taken; if the script chooses it, let it use the MASTER_PORT that it is given",
    ),
    Signature(("ddp expects same model across all ranks",), "build the same model on every rank", kind="mismatch"),
    Signature(
        ("since `find_unused_parameters=true` is enabled",),
        "probably some output of forward does not reach the loss, or forward ran twice before a backward",
    ),
    Signature(
        ("expected to have finished reduction in the prior iteration",),
        "some parameters got no gradient: use them, freeze them, or pass find_unused_parameters=True",
    ),
    Signature(
        ("unexpected bus error", "killed by signal: bus error", "fatal python error: bus error"),
        f"/dev/shm may be full ({ENLARGE_SHM}), or a memory-mapped file may have shrunk or gone away",
        setting=hint_settings.ENOUGH_SHM,
        hint_if_set="a memory-mapped file has probably shrunk or gone away",
    ),
    Signature(
        ("no space left on device", "disk quota exceeded", "pytorchstreamwriter failed writing"),
        "free some space or quota, or write elsewhere",
    ),
    Signature(
        ("failed finding central directory",),
        "that file is incomplete; if it is a checkpoint whose save was cut short, use the one before it",
    ),
    Signature(
        ("stale file handle",), "another process probably replaced that file on a network disk: publish files by rename"
    ),
    Signature(
        ("offset must be non-negative and no greater than buffer length",),
        "if this is a Megatron corpus, its .bin file is shorter than its index says: prepare the data again",
    ),
    NO_MEGATRON_HELPERS,
    Signature(
        ("checkpoint being loaded used a dp world size of",),
        "resume on the original number of ranks, or convert the checkpoint",
    ),
    Signature(
        ("unrecognized arguments: --local-rank",),
        "torch.distributed.launch spells it with a hyphen since torch 2.0: accept --local-rank in the script, "
        "or start it with `muster deepspeed`, which passes --local_rank",
    ),
    Signature(
        ("childfailederror",),
        "a launcher inside this process failed; if `muster run` started it, write `muster COMMAND` instead",
    ),
    Signature(
        ("unrecognized arguments: --local_rank",),
        "deepspeed's launcher adds --local_rank: accept it in the script, or pass --no_local_rank",
        setting="--no_local_rank",
        hint_if_set="the launcher did not add --local_rank, so remove it from the script's arguments",
    ),
    # Symptoms: the rank waited for another rank, or lost its connection to one.
    NCCL_TIMEOUT,
    Signature(
        (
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
            "nccl communicator was aborted",
            "nccl hit async error",
            "watchdog detected operation error",
            "connectfullmesh failed",
            "gloo/transport/",
            "failed to recv, got 0 bytes",
            "connection to the c10d store has failed",
            "distnetworkerror",
            "we are taking the entire process down",
        ),
        role="lost-peer",
    ),
    # NCCL's general errors. They come last, because their messages also quote the more specific ones above.
    Signature(
        ("watchdog got stuck for",),
        "probably a CUDA call blocked, or a thread held the GIL; TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC sets the limit",
    ),
    Signature(
        ("unhandled system error", "unhandled cuda error"),
        "rerun with --env NCCL_DEBUG=WARN, and read the first WARN line",
        setting="NCCL_DEBUG",
        hint_if_set="read the first line with NCCL WARN in that rank's log",
    ),
)


def failed_link(text: str) -> str | None:
    """Say which peer and adapter NCCL names in an InfiniBand error, as net_ib/p2p.cc words it."""
    found = re.search(r"Got completion from peer ([^\s<]+)\S* with (?:status=|error )(\w+)(?:.* hca (\w+))?", text)
    if not found:
        return None
    return f"got error {found[2]} on its link to {found[1]}" + (f", through {found[3]}" if found[3] else "")


def match(text: str) -> Signature | None:
    """Return the first signature that has a fragment in `text`, ignoring case."""
    text = text.lower().replace(" :", ":")
    return next((row for row in SIGNATURES if any(fragment in text for fragment in row.fragments)), None)
