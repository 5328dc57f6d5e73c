"""Attention by its formula, with dense scores. No code here is shared with the package's backends."""

import functools
import itertools

import torch

import backburn as bb
from tests.utils.tolerance import assert_error_within_bound

GRADIENT_NAMES = "dq", "dk", "dv", "dsinks", "dbias"


def compute_key_distances(seqlen_q, seqlen_k, device, q_offset):
    """Return each key's index minus each query's position, as `[B or 1, 1, Sq, Sk]`."""
    q_offset = torch.as_tensor(seqlen_k - seqlen_q if q_offset is None else q_offset, device=device)
    q_positions = torch.arange(seqlen_q, device=device)[:, None] + q_offset.view(-1, 1, 1, 1).long()
    return torch.arange(seqlen_k, device=device) - q_positions


def make_window_mask(key_distances, causal=False, window=None):
    """Return a bool tensor that is True where the causal mask and the sliding window allow attention."""
    left, right = window or (None, None)
    is_unmasked = key_distances <= 0 if causal else torch.ones_like(key_distances, dtype=torch.bool)
    if left is not None:
        is_unmasked &= key_distances >= -left
    if right is not None:
        is_unmasked &= key_distances <= right
    return is_unmasked


def attention_reference(
    q, k, v, sinks=None, bias=None, *, causal=False, window=None, mask=None, scale=None, softcap=None,
    alibi_slopes=None, q_offset=None, dropout_p=0.0, seed=None, batch_offset=0, detach_lse=False,
):  # fmt: skip
    """Return the output and the log-sum-exp, with every operation in the dtype of the inputs.

    `sinks` is `[H]`, or has one element for each row. `mask` is a bool tensor, and may have one head for each KV head.
    `batch_offset` is the index of the first batch entry for dropout. `detach_lse` treats the softmax denominator as a
    constant, which leaves the gradients' terms uncancelled.
    """
    _, seqlen_q, num_heads, head_dim = q.shape
    _, seqlen_k, num_kv_heads, _ = k.shape
    k, v = (x.repeat_interleave(num_heads // num_kv_heads, dim=2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (head_dim**-0.5 if scale is None else scale)
    key_distances = compute_key_distances(seqlen_q, seqlen_k, q.device, q_offset)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * key_distances.abs()).to(q.dtype)
    scores = scores.masked_fill(~make_window_mask(key_distances, causal, window), -torch.inf)
    if mask is not None:
        per_head_mask = mask.repeat_interleave(num_heads // mask.shape[1], dim=1) if mask.dim() == 4 else mask
        scores = scores.masked_fill(~per_head_mask, -torch.inf)
    if sinks is not None:
        per_row_sinks = sinks[:, None] if sinks.dim() == 1 else sinks
        scores = torch.cat([scores, per_row_sinks.expand(scores.shape[:-1])[..., None]], dim=-1)

    is_fully_masked = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_fully_masked, 0)
    lse = scores.logsumexp(-1, keepdim=True)
    probs = (scores - lse.detach()).exp() if detach_lse else scores.softmax(-1)
    probs = probs[..., :seqlen_k].masked_fill(is_fully_masked, 0)
    if dropout_p:
        keep = bb.attention_dropout_mask(seed, probs.shape, dropout_p, q.device, offsets=(batch_offset, 0, 0, 0))
        dropout_scale = 1 / (1 - dropout_p) if dropout_p < 1 else 0
        probs = torch.where(keep, probs * dropout_scale, 0)
    out = torch.einsum("bhij,bjhd->bihd", probs.to(v.dtype), v)
    return out, lse.masked_fill(is_fully_masked, -torch.inf).squeeze(-1)


def _select_sequence(x, index, batched_dim_count):
    """Return batch entry `index` of an option, unless the option is the same for all sequences."""
    is_batched = isinstance(x, torch.Tensor) and x.dim() == batched_dim_count and len(x) > 1
    return x[index : index + 1] if is_batched else x


def varlen_attention_reference(
    q, k, v, sinks=None, bias=None, *, cu_seqlens, mask=None, alibi_slopes=None, q_offset=None, **options
):
    """Apply `attention_reference` to each sequence. `cu_seqlens` is the pair `(cu_seqlens_q, cu_seqlens_k)`."""
    total_q, num_heads, _ = q.shape
    out = q.new_zeros(total_q, num_heads, v.shape[2])
    lse = q.new_full((num_heads, total_q), -torch.inf)
    q_bounds, kv_bounds = (itertools.pairwise(x.tolist()) for x in cu_seqlens)
    for index, ((q_start, q_stop), (kv_start, kv_stop)) in enumerate(zip(q_bounds, kv_bounds, strict=True)):
        q_slice = slice(q_start, q_stop)
        kv_slice = slice(kv_start, kv_stop)
        score_index = ..., slice(q_stop - q_start), slice(kv_stop - kv_start)
        sequence_bias, sequence_mask = (
            None if x is None else _select_sequence(x, index, batched_dim_count=4)[score_index] for x in (bias, mask)
        )
        sequence_out, sequence_lse = attention_reference(
            q[None, q_slice],
            k[None, kv_slice],
            v[None, kv_slice],
            sinks if sinks is None or sinks.dim() == 1 else sinks[:, q_slice],
            sequence_bias,
            mask=sequence_mask,
            batch_offset=index,
            alibi_slopes=_select_sequence(alibi_slopes, index, batched_dim_count=2),
            q_offset=_select_sequence(q_offset, index, batched_dim_count=1),
            **options,
        )
        out[q_slice] = sequence_out[0]
        lse[:, q_slice] = sequence_lse[0]
    return out, lse


def compute_results(function, inputs, d_out, d_lse=None):
    """Return the output, the log-sum-exp and the gradients of `function`, by name.

    `inputs` are q, k, v, and optionally the sinks and a bias. `function` takes them and returns `(out, lse)`.
    """
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    out, lse = function(*leaves)
    leaves_by_name = {name: x for name, x in zip(GRADIENT_NAMES, leaves, strict=False) if x is not None}
    pairs = [(y, dy.to(y.dtype)) for y, dy in ((out, d_out), (lse, d_lse)) if dy is not None]
    outputs, grad_outputs = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves_by_name.values()), grad_outputs, materialize_grads=True)
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves_by_name, gradients, strict=True))}


def assert_within_tolerance(actual, inputs, d_out, d_lse=None, **options):
    """Apply `assert_error_within_bound` to each of attention's results in the dict `actual`.

    The gradients of Q, K and the bias are differences, which cancel to exactly zero when a row has one key, and the
    gradient of a sink is a sum over rows of either sign. Their rounding error is taken at the magnitude of those terms.
    """
    reference = functools.partial(
        varlen_attention_reference if "cu_seqlens" in options else attention_reference, **options
    )
    float64_inputs = [None if x is None else x.double() for x in inputs]
    exact = compute_results(reference, float64_inputs, d_out, d_lse)
    low_precision = compute_results(reference, inputs, d_out, d_lse)
    uncancelled = compute_results(functools.partial(reference, detach_lse=True), float64_inputs, d_out, d_lse)
    if "dsinks" in actual:
        q, k, v, sinks, *optional_bias = float64_inputs
        per_row_sinks = sinks[:, None].expand(exact["lse"].shape)
        per_row_terms = compute_results(reference, (q, k, v, per_row_sinks, *optional_bias), d_out, d_lse)["dsinks"]
        uncancelled["dsinks"] = per_row_terms.movedim(-2, 0).flatten(1).norm(dim=1)
    for name, result in actual.items():
        assert_error_within_bound(name, result, exact[name], low_precision[name], uncancelled[name], inputs[0].dtype)
