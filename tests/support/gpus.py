"""A stand-in for NVIDIA's driver libraries, which follows a script of faults and delays. `nvml.c` is its source."""

import subprocess
from pathlib import Path

UUIDS = ["GPU-aaaa-0", "GPU-bbbb-1", "GPU-cccc-2", "GPU-dddd-3"]
NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH, UNKNOWN = 4, 9, 15, 16, 18, 999
HARDWARE_THERMAL_SLOWDOWN, POWER_CAP = 0x40, 0x04

_LIBRARIES = {"libnvidia-ml.so.1": [], "libcuda.so.1": ["-DAS_CUDA"]}
_KEYS = {
    # Of the host.
    "count",  # The number of GPUs, which is otherwise 4.
    "init",  # What nvmlInit returns.
    "init_delay",  # In milliseconds.
    "cuda_init",  # What cuInit returns.
    # Of a GPU.
    "error",  # What every call returns.
    "delay",  # Of every call, in milliseconds.
    "xid",  # One event.
    "ecc",  # The number of uncorrected errors.
    "remap_pending",
    "remap_failed",
    "recovery_action",
    "nvlinks",  # How many of 18 are up.
    "fabric_state",
    "load",  # In percent.
    "clock",  # In MHz.
    "clock_reasons",
    "used",  # In MiB.
    "pid",  # The process that holds the used memory.
    "mig",  # The number of instances.
}


def build_driver(folder):
    """Builds the libraries, and returns their folder. With no script there, they show four healthy GPUs."""
    for name, flags in _LIBRARIES.items():
        source = Path(__file__).with_name("nvml.c")
        subprocess.run(["gcc", "-shared", "-fPIC", *flags, source, "-o", folder / name], check=True)
    return str(folder)


class ScriptedDriver:
    """The built driver with a script of its own, and a made-up /dev and /sys. Give a job its `env`."""

    def __init__(self, built, folder):
        self.folder = folder
        (folder / "dev").mkdir(parents=True)
        for name in _LIBRARIES:
            (folder / name).symlink_to(Path(built) / name)
        self.env = {"LD_LIBRARY_PATH": str(folder), "_MUSTER_DEVICE_ROOT": str(folder)}

    def set(self, **settings):
        """Changes what `gpu` on `host` reports from now on. Without them, it changes every GPU or every host."""
        with (self.folder / "script").open("a") as script:
            script.write(_lines(**settings))

    def statement(self, **settings):
        """The same as a line of Python, for a rank to run."""
        return f"print({_lines(**settings)!r}, end='', file=open({str(self.folder / 'script')!r}, 'a'), flush=True)"

    def write(self, path, text=""):
        """Makes a file such as dev/nvidiactl."""
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(text)
        return self.folder / path


def _lines(*, host="*", gpu="*", **settings):
    assert settings.keys() <= _KEYS, settings
    return "".join(f"{host} {gpu} {key} {int(value)}\n" for key, value in settings.items())
