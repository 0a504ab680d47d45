"""Stand-ins for NVIDIA's driver libraries, with four GPUs."""

import shutil
import subprocess

import pytest

UUIDS = ["GPU-aaaa-0", "GPU-bbbb-1", "GPU-cccc-2", "GPU-dddd-3"]
NVML = """
#include <stdio.h>
#include <stdlib.h>
int nvmlInit_v2(void) { return getenv("NO_DRIVER") ? 9 : 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = getenv("NO_DRIVER") ? 99 : 4; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = index; return 0; }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    int letter = 'a' + handle;
    snprintf(uuid, size, "GPU-%c%c%c%c-%ld", letter, letter, letter, letter, handle);
    return 0;
}
"""
CUDA = """
#include <stdio.h>
int cuInit(unsigned flags) { return fclose(fopen("cuda-was-initialised", "w")); }
"""


def build_driver(folder):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc, to build a stand-in for the GPU driver")
    for name, source in (("libnvidia-ml.so.1", NVML), ("libcuda.so.1", CUDA)):
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name], input=source.encode(), check=True)
    return str(folder)
