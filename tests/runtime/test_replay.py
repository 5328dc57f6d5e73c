"""A replay computes what the traced function would, or the function is not replayed."""

import functools
import threading
import weakref

import pytest
import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils.flop_counter import FlopCounterMode

import backburn as bb
from backburn.interop.flash_attn import flash_attn_qkvpacked_func
from backburn.runtime.replay import cache
from tests.utils import replay_checks
from tests.utils.environment import DEVICE, HALF_DTYPE
from tests.utils.inputs import make_qkv, randn

pytestmark = pytest.mark.manual_replay


@pytest.fixture
def trace_outcomes(monkeypatch):
    """Trace the second call with each cache key, even if it launches no kernel. List whether each is replayable."""
    outcomes = []
    trace_call = cache.trace_call

    def trace_and_log(function, values, requires_launch=True):
        results, replay = trace_call(function, values, requires_launch=False)
        outcomes.append(replay is not None)
        return results, replay

    replay_checks.enable_replay_on_any_device(monkeypatch, warmup_call_count=2)
    monkeypatch.setattr(cache, "trace_call", trace_and_log)
    return outcomes


def run_rowwise_operators(x, residual, weight):
    y, h = bb.add_layer_norm(x[:, 1:], residual[:, 1:], weight, dropout_p=0.1)
    return bb.softmax(bb.swiglu(torch.cat([y, h], -1)), causal=True)


def run_fp8_mlp(x, *parameters):
    mlp = bb.nn.NormMLP(24, 40, device="meta")
    return torch.func.functional_call(mlp, dict(zip(mlp.state_dict(), parameters, strict=True)), x)


def run_attention_under_autocast(x, bias, sinks):
    with torch.autocast(DEVICE, HALF_DTYPE):
        return bb.attention(x.float(), x, x, bias=bias, sinks=sinks)


# Each case has a function and the shapes of its inputs.
CASES = {
    "attention": (lambda qkv: bb.attention(*qkv.unbind(2), causal=True, dropout_p=0.1), [(1, 43, 3, 2, 64)]),
    "qkv_packed": (flash_attn_qkvpacked_func, [(1, 21, 3, 1, 16)]),
    "casts and views": (run_attention_under_autocast, [(1, 21, 1, 16), (21, 21), (1,)]),
    "rowwise": (run_rowwise_operators, [(3, 7, 24), (3, 7, 24), (24,)]),
    "fp8": (run_fp8_mlp, [(2, 9, 24), (24,), (80, 24), (24, 40)]),
}


@pytest.mark.parametrize("name", CASES)
def test_replay_matches_eager_on_other_tensors(trace_outcomes, monkeypatch, name):
    function, shapes = CASES[name]

    def compute_results(inputs):
        torch.manual_seed(1)
        y = function(*inputs)
        return y, *torch.autograd.grad(y, inputs, y.detach().tanh())

    with bb.backend("portable"):
        for seed in range(5):
            torch.manual_seed(seed)
            inputs = [randn(*shape).requires_grad_() for shape in shapes]
            actual = compute_results(inputs)
        assert set(trace_outcomes) == {True}
        monkeypatch.setattr(cache, "IS_ENABLED", False)
        replay_checks.isolate_replay_cache(monkeypatch)
        replay_checks.assert_same_results(actual, compute_results(inputs))


def test_cache_key_covers_what_host_code_can_branch_on(trace_outcomes, request):
    def hash_metadata(x, number):
        layout = *x.shape, *x.stride(), x.itemsize, x.data_ptr() % 16, x.is_neg()
        global_state = torch.backends.cuda.matmul.fp32_precision, torch.is_grad_enabled()
        return x.new_full((), hash((layout, number, global_state)) % 1000, dtype=torch.int32)

    function = cache.enable_replay(hash_metadata)
    x = randn(5, 4)
    views = [x[:4], x[:4].T, x[1:], x[:3], x[:4].float(), torch._neg_view(x[:4])]
    matmul_settings = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul_settings, "fp32_precision", matmul_settings.fp32_precision))
    for precision, is_grad_enabled in [("ieee", True), ("tf32", True), ("tf32", False)]:
        matmul_settings.fp32_precision = precision
        with torch.set_grad_enabled(is_grad_enabled):
            for values in [(x[:4], 2), *((view, 1) for view in views)] * 3:
                assert function(*values) == hash_metadata(*values)
    assert trace_outcomes == [True] * 21


def test_aliased_arguments_have_their_own_cache_key(trace_outcomes):
    subtract = cache.enable_replay(torch.sub)
    x, y = randn(2, 8)
    assert not any(subtract(x, x).any() for _ in range(3))
    assert torch.equal(subtract(x, y), x - y)
    assert trace_outcomes == [True]


CAPTURED_TENSOR = torch.ones((), device=DEVICE)


@pytest.mark.parametrize(
    "function",
    [lambda x: x + x[0].item(), lambda x: x[x > 0] * 2, lambda x: x + CAPTURED_TENSOR],
    ids=["item", "dynamic shape", "captured tensor"],
)
def test_call_that_depends_on_more_than_its_key_is_not_replayed(trace_outcomes, function):
    replayed_function = cache.enable_replay(function)
    for x in randn(4, 8):
        assert torch.equal(replayed_function(x), function(x))
    assert trace_outcomes == [False]


def test_cpu_cu_seqlens_are_validated_in_every_call(trace_outcomes):
    q, k, v = (x[0] for x in make_qkv(20, batch_size=1, num_heads=1, head_dim=16))
    with bb.backend("portable"):
        for _ in range(4):
            bb.varlen_attention(q, k, v, torch.tensor([0, 5, 20]))
        assert False in trace_outcomes
        with pytest.raises(ValueError, match="must not decrease"):
            bb.varlen_attention(q, k, v, torch.tensor([0, 25, 20]))


def test_replay_keeps_autocast_disabled_regions(trace_outcomes):
    def square_in_float32(x):
        with torch.autocast(DEVICE, enabled=False):
            return x @ x

    function = cache.enable_replay(square_in_float32)
    with torch.autocast(DEVICE, HALF_DTYPE):
        assert {function(randn(8, 8, dtype=torch.float32)).dtype for _ in range(3)} == {torch.float32}
    assert trace_outcomes == [True]


def test_replay_follows_autocast_dtype(trace_outcomes):
    square = cache.enable_replay(lambda x: x @ x)
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(DEVICE, dtype):
            assert {square(randn(8, 8, dtype=torch.float32)).dtype for _ in range(3)} == {dtype}
    assert trace_outcomes == [True, True]


def test_concurrent_traces_leave_no_mode_active():
    second_started = threading.Event()
    first_finished = threading.Event()

    def run_first(x):
        second_thread.start()
        second_started.wait(0.2)

    def run_second(x):
        second_started.set()
        first_finished.wait(10)

    x = randn(1)
    second_thread = threading.Thread(target=cache.trace_call, args=(run_second, (x,)))
    cache.trace_call(run_first, (x,))
    first_finished.set()
    second_thread.join()
    assert second_started.is_set()
    assert not is_in_torch_dispatch_mode()


def test_dispatch_mode_sees_operators_of_replayed_function(trace_outcomes):
    square = cache.enable_replay(lambda x: x @ x)
    x = randn(8, 8)
    for _ in range(3):
        square(x)
    with FlopCounterMode(display=False) as counter:
        square(x)
    assert counter.get_total_flops() == 2 * 8**3


def test_replay_holds_no_tensor(trace_outcomes):
    double = cache.enable_replay(lambda x: x * 2)
    x = randn(8)
    for _ in range(3):
        double(x)
    storage_reference = weakref.ref(x.untyped_storage())
    del x
    assert trace_outcomes == [True]
    assert storage_reference() is None
