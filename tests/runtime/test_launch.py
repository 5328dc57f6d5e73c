import pytest

from tests.utils.environment import DEVICE, mark_slow, run_python

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="torch loads the real driver before the mock can replace it")

WITHOUT_PRIVATE_ENCODER = """
import runpy
from backburn.runtime import triton_private
triton_private._get_private_encoder = lambda: None
runpy.run_module("tests.utils.scripts.compare_launches", run_name="__main__")
"""


@pytest.mark.parametrize(
    "command",
    [("-m", "tests.utils.scripts.compare_launches"), mark_slow(("-c", WITHOUT_PRIVATE_ENCODER))],
    ids=["cached descriptors", "without private encoder"],
)
def test_launch_parameters_match_triton(command):
    *launches, hooked_kernel_name, hooked_launch = run_python(*command).split()
    assert launches[0::2] == launches[1::2]
    assert len(set(launches)) == 3
    assert hooked_kernel_name.endswith("_kernel")
    assert hooked_launch == launches[0]
