"""`bb.nn.MultiheadAttention`, against `torch.nn.MultiheadAttention`."""

import copy
import functools
import inspect
import itertools
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import backburn as bb
from backburn.attn.reference import host as reference_backend
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import randn

FACTORY_KWARGS = {"device": DEVICE, "dtype": torch.float64}
EMBED_DIM = 16
NUM_HEADS = 2
BATCH_SIZE = 3


@pytest.fixture
def forward_calls(monkeypatch):
    """A list with one element for each forward pass of the reference backend, which runs all float64 calls."""
    calls = []
    original_forward = reference_backend.forward
    monkeypatch.setattr(reference_backend, "forward", lambda *args: calls.append(original_forward(*args)))
    return calls


def make_module_pair(**options):
    """Return backburn's module and PyTorch's, with equal parameters. State dicts are loaded in both directions."""
    module = bb.nn.MultiheadAttention(EMBED_DIM, NUM_HEADS, **options, **FACTORY_KWARGS)
    torch_module = torch.nn.MultiheadAttention(EMBED_DIM, NUM_HEADS, **options, **FACTORY_KWARGS)
    for parameter in torch_module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    module.load_state_dict(torch_module.state_dict())
    torch_module.load_state_dict(module.state_dict())
    return module, torch_module


def assert_modules_match(modules, *tensors, **options):
    """Compare the output, the attention weights, and the gradients of the parameters, inputs and masks."""

    def compute_results(module):
        out, weights = module(*tensors, **options)
        inputs = [x for x in (*tensors, *options.values()) if getattr(x, "requires_grad", False)]
        gradients = torch.autograd.grad(out.square().sum(), [*module.parameters(), *inputs], materialize_grads=True)
        return {"out": out, "weights": weights, "gradients": gradients}

    actual, expected = map(compute_results, modules)
    torch.testing.assert_close(actual, expected)
    assert actual["out"].is_contiguous() or not expected["out"].is_contiguous()


def make_input(seqlen, layout="sequence_first", feature_count=EMBED_DIM):
    shapes = {"sequence_first": (seqlen, BATCH_SIZE), "batch_first": (BATCH_SIZE, seqlen), "unbatched": (seqlen,)}
    return torch.randn(*shapes[layout], feature_count, **FACTORY_KWARGS, requires_grad=True)


def make_key_padding_mask(seqlens):
    return torch.arange(max(seqlens), device=DEVICE) >= torch.tensor(seqlens, device=DEVICE)[:, None]


@pytest.mark.parametrize("layout", ["sequence_first", "batch_first", "unbatched"])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"kdim": 6, "vdim": 10}, {"add_bias_kv": True, "add_zero_attn": True}], ids=str
)
def test_projections_and_layouts(layout, options, forward_calls):
    modules = make_module_pair(batch_first=layout == "batch_first", **options)
    query = make_input(5, layout)
    key = make_input(7, layout, options.get("kdim", EMBED_DIM))
    value = make_input(7, layout, options.get("vdim", EMBED_DIM))
    input_triples = [(query, key, value)]
    if "kdim" not in options:
        input_triples += [(query, query, query), (query, key, key), (key, key, value)]
    for tensors in input_triples:
        assert_modules_match(modules, *tensors, need_weights=False)
    assert len(forward_calls) == len(input_triples)
    assert_modules_match(modules, query, key, value)
    assert_modules_match(modules, query, key, value, average_attn_weights=False)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("has_extra_keys", [False, True])
@pytest.mark.parametrize("layout", ["sequence_first", "unbatched"])
def test_mask_combinations(layout, has_extra_keys):
    def make_bool_and_float_masks(*shape):
        # Key 0 is never masked, because PyTorch returns NaN for a fully masked query.
        is_masked = (torch.rand(shape, device=DEVICE) < 0.4) & (torch.arange(7, device=DEVICE) > 0)
        return [is_masked, torch.randn(shape, **FACTORY_KWARGS).masked_fill(is_masked, -torch.inf).requires_grad_()]

    module, torch_module = modules = make_module_pair(add_bias_kv=has_extra_keys, add_zero_attn=has_extra_keys)
    x = make_input(5, layout)
    memory = make_input(7, layout)
    batch_shape = () if layout == "unbatched" else (BATCH_SIZE,)
    batch_head_count = NUM_HEADS if layout == "unbatched" else BATCH_SIZE * NUM_HEADS
    key_padding_masks = [None, *make_bool_and_float_masks(*batch_shape, 7)]
    attn_masks = [None, *make_bool_and_float_masks(5, 7), *make_bool_and_float_masks(batch_head_count, 5, 7)]
    for key_padding_mask, attn_mask in itertools.product(key_padding_masks, attn_masks):
        options = {"key_padding_mask": key_padding_mask, "attn_mask": attn_mask, "need_weights": False}
        assert_modules_match(modules, x, memory, memory, **options)

    for key_padding_mask, query, need_weights in itertools.product(key_padding_masks, (x, memory), (False, True)):
        causal_mask = torch.ones(len(query), 7, dtype=torch.bool, device=DEVICE).triu(1)
        options = {"key_padding_mask": key_padding_mask, "is_causal": True, "need_weights": need_weights}
        assert_modules_match(modules, query, memory, memory, attn_mask=causal_mask, **options)
        expected = torch_module(query, memory, memory, attn_mask=causal_mask, **options)
        torch.testing.assert_close(module(query, memory, memory, **options), expected)


@pytest.mark.parametrize("layout", ["sequence_first", "unbatched"])
@pytest.mark.parametrize("has_extra_keys", [False, True])
def test_is_causal_accepts_maximum_length_mask(layout, has_extra_keys):
    module, _ = modules = make_module_pair(add_bias_kv=has_extra_keys)
    x = make_input(5, layout)
    float_mask = torch.nn.Transformer.generate_square_subsequent_mask(32, **FACTORY_KWARGS)
    for attn_mask in (float_mask, float_mask.isinf()):
        assert_modules_match(modules, x, x, x, attn_mask=attn_mask, is_causal=True, need_weights=False)
    with pytest.raises(ValueError, match="attn_mask must have 2 or 3 dimensions"):
        module(x, x, x, attn_mask=float_mask[0], is_causal=True, need_weights=False)


def test_is_causal_with_key_padding_mask_applies_attn_mask():
    """PyTorch discards the hint here, so a causal mask may also carry a window or a bias."""
    modules = make_module_pair()
    x = make_input(5)
    is_masked = ~torch.ones(5, 5, dtype=torch.bool, device=DEVICE).tril().triu(-2)
    bool_masks = [is_masked, make_key_padding_mask([5, 4, 4])]
    float_masks = [torch.randn(mask.shape, **FACTORY_KWARGS).masked_fill(mask, -torch.inf) for mask in bool_masks]
    for attn_mask, key_padding_mask in [bool_masks, float_masks]:
        masks = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask}
        assert_modules_match(modules, x, x, x, is_causal=True, need_weights=False, **masks)


def test_dropout_applies_only_in_training():
    module, torch_module = make_module_pair(dropout=1.0)
    x = make_input(5)
    torch.testing.assert_close(module(x, x, x, need_weights=False)[0], module.out_proj.bias.expand_as(x))
    assert_modules_match((module.eval(), torch_module.eval()), x, x, x, need_weights=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_transformer_encoder_calls_unpickled_module(is_training, is_padded, forward_calls):
    options = {"batch_first": True, **FACTORY_KWARGS}
    layer = torch.nn.TransformerEncoderLayer(EMBED_DIM, NUM_HEADS, 32, dropout=0.0, **options)
    torch_encoder = torch.nn.TransformerEncoder(layer, num_layers=2).train()  # training mode disables the fast path
    layer.self_attn = pickle.loads(pickle.dumps(bb.nn.MultiheadAttention(EMBED_DIM, NUM_HEADS, **options)))
    encoder = torch.nn.TransformerEncoder(layer, num_layers=2).train(is_training)
    encoder.load_state_dict(torch_encoder.state_dict())
    x = make_input(5, "batch_first")
    is_padding = make_key_padding_mask([5, 2, 3]) if is_padded else None
    with torch.no_grad():
        outputs = [model(x, src_key_padding_mask=is_padding) for model in (encoder, torch_encoder)]
    torch.testing.assert_close(*(out[~is_padding] if is_padded else out for out in outputs))
    assert len(forward_calls) == 2


def test_autocast_in_eager_and_compiled_mode():
    def compute_results(module, x):
        with torch.autocast(DEVICE, HALF_DTYPE):
            out, _ = module(x, x, x, key_padding_mask, need_weights=False, is_causal=True)
        return out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))

    module = bb.nn.MultiheadAttention(128, NUM_HEADS, batch_first=True, device=DEVICE)
    x = randn(2, 20, 128, dtype=torch.float32)
    key_padding_mask = make_key_padding_mask([20, 11])
    eager_results = compute_results(module, x)
    compiled_results = compute_results(torch.compile(module, fullgraph=True, backend="aot_eager"), x)
    torch.testing.assert_close(compiled_results, eager_results)
    assert eager_results[0].dtype == HALF_DTYPE
    float64_results = compute_results(copy.deepcopy(module).double(), x.double())
    tolerance = 4 * torch.finfo(HALF_DTYPE).eps  # each result accumulates several rounding errors
    for actual, expected in zip(eager_results, float64_results, strict=True):
        assert (actual - expected).norm() < tolerance * expected.norm()


def test_invalid_arguments_raise():
    module, _ = make_module_pair()
    x = make_input(5)
    for tensors, options, message in [
        ((x, x[..., :8], x), {}, "key must have 16 features"),
        ((x, x, x[0]), {}, "all 2-D or all 3-D"),
        ((x, x, x), {"key_padding_mask": x[..., 0] > 0}, r"key_padding_mask must have shape \(3, 5\)"),
        ((x, x, x), {"attn_mask": x.new_zeros(3, 5, 5)}, r"attn_mask must have shape \(5, 5\) or \(6, 5, 5\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            module(*tensors, need_weights=False, **options)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_selective_checkpoint_policy_avoids_recomputing_attention(is_compiled, forward_calls):
    module, _ = make_module_pair(dropout=0.5)
    x = make_input(5)
    context_fn = functools.partial(create_selective_checkpoint_contexts, [torch.ops.backburn.attention.default])

    def run_module(x):
        return module(x, x, x, need_weights=False)[0]

    def run_checkpointed(x):
        return checkpoint(run_module, x, use_reentrant=False, context_fn=context_fn)

    def compute_results(function):
        function = torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function
        torch.manual_seed(1)
        out = function(x)
        return out, torch.autograd.grad(out.square().sum(), x)

    # On a GPU, this option would give the checkpoint a separate generator, and so a different dropout mask.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        torch.testing.assert_close(compute_results(run_checkpointed), compute_results(run_module))
    assert len(forward_calls) == 2


@pytest.mark.parametrize("method_name", ["__init__", "forward"])
def test_signature_matches_pytorch(method_name):
    def get_parameters(module_class):
        parameters = inspect.signature(getattr(module_class, method_name)).parameters
        return [(name, parameter.default) for name, parameter in parameters.items()]

    assert get_parameters(bb.nn.MultiheadAttention) == get_parameters(torch.nn.MultiheadAttention)


def test_skip_init():
    assert type(torch.nn.utils.skip_init(bb.nn.MultiheadAttention, EMBED_DIM, NUM_HEADS)) is bb.nn.MultiheadAttention
