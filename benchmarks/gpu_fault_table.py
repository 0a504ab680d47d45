"""The jobs that benchmarks/faults.py runs on a stand-in for NVIDIA's driver. GPU 1, which is rank 1's, is at fault."""

from fault_table import Fault, Healthy, job, on_rank_1

DRIVER = """
def driver(gpu=1, **settings):
    with open("driver/script", "a") as script:
        script.writelines(f"* {gpu} {key} {value}\\n" for key, value in settings.items())
def append(path, text):
    with open(f"driver/{path}", "a") as file:
        print(text, file=file)
"""
LAUNCH_FAILURE = "raise RuntimeError('CUDA error: unspecified launch failure')"
ECC_ERROR = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
UNKNOWN_ERROR = "raise RuntimeError('CUDA error: unknown error')"
NCCL_ERROR = "raise RuntimeError('NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)')"
VICTIM_FIRST = f"""
if strike():
    driver(error=15)
    read_shard()
if rank == 0:
    time.sleep(0.2)
    {NCCL_ERROR}
"""
GSP_TIMEOUT = "NVRM: Xid (PCI:0000:19:00): 119, pid=1, name=python, Timeout after 6s of waiting for RPC response"


def during(title: str, cause: str, *lines: str, stalls: bool = False) -> Fault:
    return Fault(title, on_rank_1(*lines, setup=DRIVER), cause, stalls=stalls, driver=())


def before(title: str, cause: str, **settings: int) -> Fault:
    return Fault(title, job(""), cause, driver=(settings,))


GPU_FAULTS = {
    "off-the-bus": during("a GPU falls off the bus", "fell off the bus", "driver(xid=79, error=15)", LAUNCH_FAILURE),
    "off-the-bus-stall": during(
        "the same, and its rank stalls*", "fell off the bus", "driver(xid=79, error=15)", "read_shard()", stalls=True
    ),
    "lost-abort": during("a GPU is lost, and its rank aborts", "GPU 1 .* is lost", "driver(error=15)", "os.abort()"),
    "victim-first": Fault(
        "a GPU is lost, and another rank fails first",
        job(DRIVER + VICTIM_FIRST),
        "GPU 1 .* is lost",
        driver=(),
    ),
    "double-bit": during("a double-bit ECC error", "Xid 48", "driver(xid=48, ecc=1, remap_pending=1)", ECC_ERROR),
    "ecc-count": during("only the ECC counter shows an error", "uncorrected ECC", "driver(ecc=1)", UNKNOWN_ERROR),
    "uncontained": during("an uncontained memory error", "Xid 95", "driver(xid=95)", LAUNCH_FAILURE),
    "remap-failure": during("a row cannot be remapped", "Xid 64", "driver(xid=64, remap_failed=1)", UNKNOWN_ERROR),
    "gsp-error": during("an error in the GPU's system processor", "Xid 120", "driver(xid=120)", UNKNOWN_ERROR),
    "gsp-timeout": during(
        "a GPU stops answering, and NVML blocks",
        "Xid 119",
        "driver(delay=3600000)",
        f"append('dev/kmsg', {GSP_TIMEOUT!r})",
        LAUNCH_FAILURE,
    ),
    "reset-required": during("a GPU needs a reset", "needs a reset", "driver(error=16)", UNKNOWN_ERROR),
    "reboot": during("the driver asks for a reboot", "awaits a reboot", "driver(recovery_action=2)", UNKNOWN_ERROR),
    "nvlink": during(
        "an NVLink fails",
        "12 of 18 NVLinks",
        "driver(xid=74, nvlinks=12)",
        "raise RuntimeError('CUDA error: uncorrectable NVLink error detected during the execution')",
    ),
    "port-down": during(
        "an InfiniBand port goes down",
        "mlx5_0:1 .* is DOWN",
        "open('driver/sys/class/infiniband/mlx5_0/ports/1/state', 'w').write('1: DOWN')",
        NCCL_ERROR,
    ),
    "page-fault": during(
        "a kernel's bug logs an Xid",
        "(?s)raised RuntimeError.*illegal memory access.*Xid 31",
        "driver(xid=31)",
        "raise RuntimeError('CUDA error: an illegal memory access was encountered')",
    ),
    "nvml-blocked": during(
        "NVML blocks, and a rank has a bug",
        "ValueError: bad batch",
        "driver(delay=3600000)",
        "raise ValueError('bad batch')",
    ),
    "lost-before": before("a GPU is lost before the job", "GPU 1 .* is lost", gpu=1, error=15),
    "ecc-before": before("an old ECC error awaits a reset", "awaits a reset", gpu=1, ecc=1, remap_pending=1),
    "mismatch-before": before("the driver does not match its library", "VERSION_MISMATCH", init=18, cuda_init=803),
}


def meanwhile(title: str, statement: str) -> Healthy:
    """The pause is a stall, on which the hosts check their GPUs."""
    return Healthy(title, on_rank_1(statement, "time.sleep(4)", setup=DRIVER), driver=())


HEALTHY_GPUS = {
    "old-errors": Healthy("errors from before the last reset", job(""), driver=({"ecc": 3}, {"gpu": 1, "xid": 79})),
    "pending-remap": Healthy("a pending row remapping", job(""), driver=({"remap_pending": 1},)),
    "mild-xids": meanwhile("Xids 43, 63, 92 and 94", "for xid in (43, 63, 92, 94): driver(xid=xid)"),
    "unused-gpu": meanwhile("a GPU that the job does not use falls off the bus", "driver(3, xid=79, error=15)"),
    "throttled": meanwhile("a throttled GPU", "driver(clock_reasons=0x40, clock=345)"),
    "link-down": meanwhile("an NVLink goes down", "driver(nvlinks=17)"),
    "blocked-nvml": meanwhile("NVML blocks", "driver(delay=3600000)"),
}
