"""Select the backend of `grouped_gemm` and `moe`."""

import torch

from backburn.quantization.formats import Granularity
from backburn.runtime.backends import BackendName, cache_selection, get_device_unsupported_reason, select_backend


@cache_selection
def select_experts_backend(
    forced_backend: BackendName | None, device: torch.device, dtype: torch.dtype, fp8_granularity: Granularity | None
) -> BackendName:
    def get_unsupported_reason(name: BackendName) -> str | None:
        if reason := get_device_unsupported_reason(name, device):
            return reason
        if dtype == torch.float64 or (name == "hopper" and dtype == torch.float32):
            return f"the kernels do not support {dtype}"
        if name == "hopper" and fp8_granularity == "block":
            return "the Hopper GEMM does not support BlockScaling"
        return None

    return select_backend(forced_backend, get_unsupported_reason).backend
