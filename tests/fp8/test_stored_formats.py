"""FP8 state and objects that version 0.1.0 stored still load."""

import io
import math
import pickle

import pytest
import safetensors.torch
import torch

import backburn as bb
from tests.fp8.helpers import DELAYED
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, ROOT

# A report with only the fields `converted` and `skipped`, pickled with protocol 2.
STORED_CONVERSION = (
    b"\x80\x02cbackburn.nn.convert\nConversion\n"
    b"]X\x01\x00\x00\x000a}X\x01\x00\x00\x001X\x07\x00\x00\x00skippeds\x86\x81."
)


def test_stored_delayed_state_loads_and_updates():
    stored = safetensors.torch.load_file(ROOT / "tests/fixtures/delayed_mlp.safetensors")
    mlp = bb.nn.NormMLP(16, 16, device=DEVICE, dtype=torch.bfloat16, recipe=DELAYED)
    mlp.load_state_dict(stored)
    assert_same_bits({name: x.cpu() for name, x in mlp.state_dict().items()}, stored)
    history = stored["up.fp8_amax_history"]
    assert torch.equal(stored["up.fp8_scale"], torch.tensor([448, 448, 57344]) / history.amax(0))
    torch.optim.SGD(mlp.parameters()).step()
    assert torch.equal(mlp.up.fp8_scale.cpu(), stored["up.fp8_scale"])
    assert torch.equal(mlp.up.fp8_amax_history[1:3].cpu(), history[2:])


@pytest.mark.parametrize("weights_only", [False, True])
def test_quantized_keeps_its_pickled_module_path(weights_only):
    expected = bb.fp8.quantize(torch.randn(4, 16), granularity="row", transpose=True)
    torch.save(expected, file := io.BytesIO())
    assert b"backburn.fp8.formats\nQuantized" in file.getvalue()
    with torch.serialization.safe_globals([bb.fp8.Quantized]):
        actual = torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
    assert type(actual) is bb.fp8.Quantized
    assert torch.equal(actual.dequantize(), expected.dequantize())
    assert torch.equal(actual.T.dequantize(), expected.T.dequantize())


def test_stored_conversion_report_loads():
    report = pickle.loads(STORED_CONVERSION)
    assert (report.converted, report.skipped) == (["0"], {"1": "skipped"})
    assert math.isnan(report.fp8_fraction)
    assert str(report).splitlines() == ["1 of 2 linear layers turned to FP8", "  not 1: skipped"]
