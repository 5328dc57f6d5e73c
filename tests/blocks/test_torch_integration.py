"""The blocks with autograd, `torch.compile`, autocast, checkpointing, replay and CUDA graphs."""

import functools

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from backburn.blocks import autograd
from backburn.blocks.op import forward_op
from tests.blocks.cases import each_block, each_precision
from tests.utils import replay_checks
from tests.utils.attention_checks import assert_same_bits
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.references.blocks import TABLE_NAMES, compute_block_results, make_block_inputs, run_block


def compute_seeded_results(options, function=None, seed=1):
    torch.manual_seed(seed)
    return compute_block_results(function or functools.partial(run_block, options), make_block_inputs(options))


def make_leaves(options, dtype=HALF_DTYPE):
    return {name: x.requires_grad_(name not in TABLE_NAMES) for name, x in make_block_inputs(options, dtype).items()}


@each_block
def test_gradcheck(options):
    options = options._replace(token_shape=(1, 2), input_size=4, widths=(16,) * len(options.widths))
    leaves = make_leaves(options, torch.float64)

    def run(*tensors):
        return tuple(run_block(options, dict(zip(leaves, tensors, strict=True))).values())

    assert torch.autograd.gradcheck(run, list(leaves.values()), fast_mode=True)


@each_precision
@each_block
def test_block_is_one_node(options, granularity):
    leaves = make_leaves(options)
    # In torch 2.11, `grad_fn` does not own its node, so the outputs must stay referenced.
    outputs = run_block(options._replace(granularity=granularity), leaves)
    (node,) = {y.grad_fn for y in outputs.values()}
    assert all(child is None or child.variable.is_leaf for child, _ in node.next_functions)


@each_precision
@each_block
def test_second_derivative_raises(options, granularity):
    leaves = make_leaves(options)
    y = run_block(options._replace(granularity=granularity), leaves)["y0"]
    (d_weight,) = torch.autograd.grad(y.sum(), leaves["weight0"], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(d_weight.sum(), leaves["x"])


@each_precision
@each_block
def test_meta_tensors_give_the_result_layouts(options, granularity):
    run = functools.partial(run_block, options._replace(granularity=granularity))
    inputs = make_block_inputs(options)
    actual = compute_block_results(run, {name: x.to("meta") for name, x in inputs.items()})
    for name, expected in compute_block_results(run, inputs).items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, expected.dtype), name


@each_precision
@each_block
def test_operators_pass_opcheck(options, granularity, monkeypatch):
    calls = []

    def record_call(op, args):
        calls.append((op, op.schema.flatten_args(args)))
        return op(args)

    for name in ("forward_op", "backward_op"):
        monkeypatch.setattr(autograd, name, functools.partial(record_call, getattr(autograd, name)))
    compute_seeded_results(options._replace(granularity=granularity))
    assert len(calls) >= 2
    for op, values in calls:
        values = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in values)
        assert set(torch.library.opcheck(op.overload, values, test_utils="test_faketensor").values()) == {"SUCCESS"}


@pytest.mark.manual_replay
@each_precision
@each_block
def test_one_compilation_matches_eager_at_any_token_count(options, granularity):
    options = options._replace(granularity=granularity)
    torch.use_deterministic_algorithms(False)  # the compiler's default mode
    torch.compiler.reset()
    compiler = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(functools.partial(run_block, options), fullgraph=True, dynamic=True, backend=compiler)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for token_shape in [(2, 19), (3, 32)]:
            resized = options._replace(token_shape=token_shape)
            assert_same_bits(compute_seeded_results(resized, compiled), compute_seeded_results(resized))


@each_precision
@each_block
def test_autocast_keeps_the_dtypes_of_the_residual_and_the_gradients(options, granularity):
    run = functools.partial(run_block, options._replace(granularity=granularity))
    inputs = make_block_inputs(options)
    with torch.autocast(DEVICE, HALF_DTYPE):
        actual = compute_block_results(run, {name: x.float() for name, x in inputs.items()})
    half_names = {name for name, result in actual.items() if result.dtype == HALF_DTYPE}
    assert half_names == (set() if options.adds_skip else {"y0", "y1", "y2"})
    for name, expected in compute_block_results(run, inputs | {"residual": inputs["residual"].float()}).items():
        assert torch.equal(actual[name].to(HALF_DTYPE), expected.to(HALF_DTYPE)), name


def save_only_blocks(context, op, *_, **__):
    return CheckpointPolicy.MUST_SAVE if op is forward_op.overload else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("policy", [None, save_only_blocks, []], ids=["full", "saved", "recomputed"])
@each_precision
@each_block
def test_checkpointing_gives_the_same_bits(options, granularity, policy):
    options = options._replace(granularity=granularity)
    contexts = {} if policy is None else {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy)}
    checkpointed = functools.partial(checkpoint, run_block, options, use_reentrant=False, **contexts)
    assert_same_bits(compute_seeded_results(options, checkpointed), compute_seeded_results(options))


@pytest.mark.manual_replay
@each_precision
@each_block
def test_replay_matches_eager_on_new_inputs(kernel_backend, options, granularity, monkeypatch):
    options = options._replace(granularity=granularity, token_shape=(1, 5))
    expected = compute_seeded_results(options, seed=2)
    replay_checks.isolate_replay_cache(monkeypatch)
    replay_checks.enable_replay_on_any_device(monkeypatch, warmup_call_count=1)
    compute_seeded_results(options)
    monkeypatch.setattr(autograd, "_make_spec", None)  # both bodies call it, and their replays do not
    assert_same_bits(compute_seeded_results(options, seed=2), expected)


@pytest.mark.gpu
@each_precision
@each_block
def test_cuda_graph_reads_new_inputs(options, granularity):
    options = options._replace(granularity=granularity)
    leaves = make_leaves(options)
    trainable = [x for x in leaves.values() if x.requires_grad]

    def run_passes():
        outputs = list(run_block(options, leaves).values())
        gradients = torch.autograd.grad(outputs, trainable, [y.detach() for y in outputs])
        return {str(index): x.detach() for index, x in enumerate((*outputs, *gradients))}

    run_passes()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_passes()
    for name, x in make_block_inputs(options).items():
        leaves[name].data.copy_(x)
    graph.replay()
    assert_same_bits(results, run_passes())
