import pytest
import torch

from tests.utils.environment import DEVICE


@pytest.fixture(params=[None, True], ids=["16bit", "fp8"])
def fp8(request):
    if request.param and DEVICE == "cuda" and (torch.version.hip or torch.cuda.get_device_capability() < (8, 9)):
        pytest.skip("FP8 needs an NVIDIA GPU of compute capability 8.9 or later")
    return request.param
