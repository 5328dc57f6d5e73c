"""`StepAttention`, which the layers of a transformers model call when they decode."""

import contextlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import backburn as bb
from backburn.attn.kv_cache.step import StepAttention, describe_call, make_step_key_padding
from tests.utils.environment import DEVICE, HALF_DTYPE, get_skip_reason
from tests.utils.inputs import make_qkv, randn
from tests.utils.references.attention import attention_reference
from tests.utils.tolerance import assert_error_within_bound

pytestmark = pytest.mark.skipif(bool(get_skip_reason("portable")), reason="needs the portable kernels")


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Force the portable backend without gradients, and return the list of the plans made for repeated launches."""
    from backburn.attn.decode import repeat

    plans = []
    make_plan = repeat.make_plan

    def record_plan(*args, **kwargs):
        plans.append(make_plan(*args, **kwargs))
        return plans[-1]

    monkeypatch.setattr(repeat, "make_plan", record_plan)
    with bb.backend("portable"), torch.no_grad():
        yield plans


def make_layer_inputs(seqlen_k=200, **options):
    return make_qkv(1, seqlen_k, num_heads=4, num_kv_heads=1, **options)


def make_left_padding(*padding_lengths):
    return torch.arange(200, device=DEVICE) >= torch.tensor(padding_lengths, device=DEVICE)[:, None]


def assert_output_close(actual, qkv, sinks=None, **options):
    exact, _ = attention_reference(*(x.double() for x in qkv), sinks, **options)
    low_precision, _ = attention_reference(*qkv, sinks, **options)
    assert_error_within_bound("out", actual, exact, low_precision, exact, actual.dtype)


@pytest.mark.parametrize("make_context", [contextlib.nullcontext, torch.inference_mode])
def test_layers_share_one_plan_and_have_their_own_outputs(make_context, plans):
    is_valid = make_left_padding(131, 200)
    layers = [(make_layer_inputs(), randn(4) + 2) for _ in range(2)]
    step_attention = StepAttention()
    with make_context():
        mask = make_step_key_padding(is_valid, seqlen_q=1)
        outputs = [step_attention.try_decode(*qkv, sinks=sinks, mask=mask, window=(None, 0)) for qkv, sinks in layers]
    assert len(plans) == 1
    for out, (qkv, sinks) in zip(outputs, layers, strict=True):
        assert_output_close(out, qkv, sinks, mask=is_valid[:, None, None])


def test_layers_with_other_layouts_or_options_have_their_own_plans():
    q, k, v = make_layer_inputs(seqlen_k=40)
    head_major_k = k.transpose(0, 1).contiguous().transpose(0, 1)
    step_attention = StepAttention()
    for qkv, options in [
        ((q, k, v), {"scale": 0.1}),
        ((q, k, v), {"scale": 0.2}),
        ((q, k, v), {"softcap": 0.2}),
        ((q, head_major_k, v), {"scale": 0.1}),
        ((q, k[:, :30], v[:, :30]), {"scale": 0.1}),
        ((q, k, v), {"bias": randn(1, 40)}),
        ((q, k, v), {"bias": randn(1, 40)}),
    ]:
        assert torch.equal(step_attention.try_decode(*qkv, **options), bb.attention(*qkv, **options))


@pytest.mark.parametrize(
    ("convert_q", "has_entry"), [(lambda q: q.transpose(1, 2), True), (lambda q: 2 * q.transpose(1, 2), False)]
)
def test_adapter_is_skipped_only_if_it_passes_views(convert_q, has_entry):
    q, k, v = make_layer_inputs(seqlen_k=40)
    step_attention = StepAttention()
    call = describe_call(q.transpose(1, 2), k, v, sinks=None, options={})
    step_attention.run_adapter(lambda: step_attention.try_decode(convert_q(call[0]), k, v), call, options={})
    forward = step_attention.find_forward(call)
    assert (forward is not None) == has_entry
    if has_entry:
        other_q = torch.randn_like(q)
        assert torch.equal(forward(other_q.transpose(1, 2), k, v, None), bb.attention(other_q, k, v))


def test_deferred_key_padding_is_an_ordinary_mask():
    is_valid = make_left_padding(150)
    mask = make_step_key_padding(is_valid, seqlen_q=1)
    qkv = make_layer_inputs()
    assert_output_close(
        StepAttention().try_decode(*qkv, mask=mask), qkv, mask=is_valid[:, None, None]
    )  # the batch is broadcast
    assert torch.equal(mask.to_dense(1), is_valid[:, None, None])
    assert not hasattr(mask, "missing_attribute")


@pytest.mark.slow
def test_deferred_key_padding_in_compiled_layer():
    torch.compiler.reset()
    is_valid = make_left_padding(150, 0)
    qkv = make_layer_inputs()
    compiled = torch.compile(bb.attention, fullgraph=True, backend="aot_eager")
    out = compiled(*qkv, mask=make_step_key_padding(is_valid, seqlen_q=1))
    assert_output_close(out, qkv, mask=is_valid[:, None, None])


def test_calls_that_need_more_than_the_kernels_are_declined():
    step_attention = StepAttention()
    q, k, v = make_layer_inputs(seqlen_k=40)
    assert step_attention.try_decode(q, k, v) is not None
    for context in torch.enable_grad(), bb.record_calls(), bb.backend("reference"), FlopCounterMode(display=False):
        with context:
            assert step_attention.try_decode(q, k, v) is None
    with torch.autocast(DEVICE, HALF_DTYPE):
        assert step_attention.try_decode(q.float(), k, v) is None
    assert step_attention.try_decode(q, k, v, dropout_p=0.5) is None
