"""Triton's real launch path over a CUDA driver that runs nothing, so that it can be tested without a GPU."""

import ctypes
import os
import subprocess
import tempfile

import triton
from triton.backends.nvidia.driver import CudaDriver

_NO_OP_FUNCTIONS = """cuCtxGetCurrent cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet
cuGetErrorString
cuDevicePrimaryCtxRetain cuDriverGetVersion cuFuncSetAttribute cuFuncSetCacheConfig cuModuleGetFunction cuModuleLoadData
cuModuleUnload cuPointerGetAttribute cuStreamIsCapturing cuCtxGetDevice_v2 cuCtxSetLimit_v2"""
_SOURCE = """
#include <string.h>
void (*on_launch)(void **parameters);
int cuLaunchKernelEx(void *config, void *kernel, void **parameters) { if (on_launch) on_launch(parameters); return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { *value = attribute == 16 ? 132 : 232448; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuTensorMapEncodeTiled(long *map, int type, int rank, long address, long *shape, long *strides, int *block) {
    memset(map, 0, 128);
    map[0] = address, map[1] = type;
    for (int i = 0; i < rank; i++) map[2 + i] = shape[i] << 16 | block[i], map[8 + i] = i ? strides[i - 1] : 0;
    return 0;
}
int cuPointerGetAttribute(long *value, int attribute, long address) { *value = address; return 0; }
"""


def install():
    """Install the mock driver, and return its library, whose `on_launch` may be set to a function."""
    no_op_names = [name for name in _NO_OP_FUNCTIONS.split() if name + "(" not in _SOURCE]
    source = _SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in no_op_names)
    directory = triton.knobs.nvidia.libcuda_path = tempfile.mkdtemp()
    path = os.path.join(directory, "libcuda.so.1")
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    library = ctypes.CDLL(path)
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    return library
