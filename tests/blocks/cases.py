"""The blocks that the tests share."""

import pytest

from tests.utils.references.blocks import BlockOptions

ATTENTION = BlockOptions(head_dim=16, has_qk_norm=True, has_residual=True)
MLP = BlockOptions(widths=(64, 64), activation="silu", has_residual=True, adds_skip=True)

each_precision = pytest.mark.parametrize("granularity", [None, "tensor"], ids=["16-bit", "fp8"])
each_block = pytest.mark.parametrize("options", [ATTENTION, MLP], ids=["attention", "mlp"])
