"""Select the backend of an operator that consists of GEMMs and fused epilogues."""

import torch

from backburn.runtime.backends import (
    CUBLAS_FALLBACK,
    BackendName,
    cache_selection,
    get_device_unsupported_reason,
    select_backend,
)


@cache_selection
def select_gemm_backend(forced_backend: BackendName | None, device: torch.device, dtype: torch.dtype) -> BackendName:
    """Return "hopper" for the fused GEMM, "portable" for cuBLAS with separate Triton kernels, or "reference"."""

    def get_unsupported_reason(name: BackendName) -> str | None:
        if reason := get_device_unsupported_reason(name, device):
            return reason
        if dtype == torch.float64 or (name == "hopper" and dtype == torch.float32):
            return f"the kernels do not support {dtype}"
        return None

    return select_backend(forced_backend, get_unsupported_reason, CUBLAS_FALLBACK).backend
