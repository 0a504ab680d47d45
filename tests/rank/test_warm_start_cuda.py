"""The warm start must never initialise a GPU's driver in the process that the ranks are forked from."""

import json
import os
import re
import subprocess

import pytest

from muster.rank.warm import fork_safety
from tests.support.harness import ROOT
from tests.support.libraries import Launcher, library

CUDA_ENV = ROOT / ".venv" / "cuda"
# The runtime finds each function through cuGetProcAddress. Whatever is not written here fails.
LIBCUDA = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
static int initialised_by;
int cuInit(unsigned flags) {
    if (!initialised_by) {
        FILE *log = fopen(getenv("CUINIT_LOG"), "a");
        fprintf(log, "%d\n", initialised_by = getpid());
        fclose(log);
        fopen("/dev/null", "r"); /* as the real driver keeps /dev/nvidiactl open */
    }
    return 100; /* CUDA_ERROR_NO_DEVICE, so that the runtime goes no further */
}
int initialised_in(void) { return initialised_by; }
int cuDeviceGetCount(int *count) { *count = 1; return initialised_by ? 0 : 3; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
static int unsupported(void) { return 801; }
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    void *own = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = dlsym(own, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
    if (!*function) *function = unsupported;
    if (status) *status = 0;
    return 0;
}
"""
NVML = """
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) { return 3; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index + 1; return 0; }
"""
BAD_FORK = "    _is_in_bad_fork = lambda: cuda.pid not in (None, os.getpid())"
REPORT = """
import ctypes, json, os
driver = ctypes.CDLL("libcuda.so.1")
found = {"pid": os.getpid(), "bad_fork": torch.cuda._is_in_bad_fork(), "after_imports": driver.initialised_in()}
torch._C._cuda_getDeviceCount()
print(json.dumps({**found, "after_use": driver.initialised_in()}))
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_cuda_build_of_torch_is_preloaded_without_initialising_cuda(ws):
    if not CUDA_ENV.exists():
        pytest.skip("needs the CUDA build of torch, which `make slow` installs")
    for name, source in (("libcuda.so.1", LIBCUDA), ("libnvidia-ml.so.1", NVML)):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{name}", "-o", ws.path / name]
        subprocess.run(command, input=source.encode(), check=True)
    log = ws.path / "cuinit.log"
    ws.env |= {"LD_LIBRARY_PATH": str(ws.path), "CUINIT_LOG": str(log)}

    def launch(script):
        """Returns the warm start's line, the ranks' reports, and the other processes that called cuInit."""
        log.write_text("")
        result = ws.muster("run", "-n", "2", "--python", CUDA_ENV / "bin" / "python", script, timeout=400)
        ranks = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
        assert len(ranks) == 2
        for rank in ranks:
            assert not rank["bad_fork"]
            assert rank["after_use"] == rank["pid"]  # This also shows that the stand-in sees torch's calls.
        [line] = [line for line in result.stderr.splitlines() if line.startswith(("muster: warm", "muster: cold"))]
        return line, ranks, set(map(int, log.read_text().split())) - {rank["pid"] for rank in ranks}

    ws.write("stack.py", "import peft\nimport torch\nfrom transformers import Trainer\n" + REPORT)
    line, ranks, others = launch("stack.py")
    assert "imported torch, peft, transformers" in line and "itself" not in line
    assert not others and [rank["after_imports"] for rank in ranks] == [0, 0]

    # Where torchao is installed, peft imports it, and it initialises CUDA. With the stand-in, that import then fails.
    ws.env["PYTHONPATH"] = str(CUDA_ENV / "extra" / "site-packages")
    ws.write("ao.py", "try:\n    import peft\nexcept Exception:\n    pass\nimport torch\n" + REPORT)
    line, _, others = launch("ao.py")
    assert "imported torch" in line and re.search(r"imports peft itself, because torchao\S* initialises CUDA", line)
    assert others  # They were replaced by their backups.
    line, _, others = launch("ao.py")
    assert "imported torch" in line and not others


@pytest.mark.integration
def test_an_unsafe_library_before_torch_leaves_torch_warm_and_is_named_and_remembered(ws):
    job = Launcher(ws)
    library(ws, "torch", "class version: hip = '7.0'\nclass cuda:\n    pid = None\n" + BAD_FORK)
    library(ws, "torchao", "import torch\ntorch.cuda.pid = PID\nopened = open(os.devnull)")
    library(ws, "peft", "import torch, torchao")
    first = job("import peft\nimport torch\nimport einops\nseen = torch.cuda._is_in_bad_fork()\n")
    assert (first.early, first.seen) == (["einops", "torch"], [False, False])
    assert "each rank imports peft itself, because torchao initialises CUDA" in first.line
    second = job()
    assert (second.imports["torch"], second.imports["torchao"]) == (1, 2)


def test_an_open_amd_driver_is_a_hazard_without_torch(monkeypatch):
    monkeypatch.setattr(fork_safety, "_AMD_DRIVER", "/dev/full")
    monkeypatch.setattr(fork_safety._thread, "_count", lambda: 0)  # pytest has threads of its own.
    baseline = fork_safety.ProcessBaseline()
    assert baseline.hazard("torch", may_fork=False) != "initialises ROCm"
    fd = os.open("/dev/full", os.O_RDONLY)
    try:
        assert baseline.hazard("torch", may_fork=False) == "initialises ROCm"
    finally:
        os.close(fd)
