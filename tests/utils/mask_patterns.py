"""Random masks of every kind.

A pattern is a function of `(batch_size, num_heads, seqlen_q, seqlen_k)`. It returns a `Mask` and the expected bool
tensor, which is computed from the documented definition of that mask.
"""

import torch

import backburn as bb
from tests.utils.environment import DEVICE


def make_index_grid(seqlen_q, seqlen_k):
    """Return the query indices as a column and the key indices as a row."""
    return torch.arange(seqlen_q, device=DEVICE)[:, None], torch.arange(seqlen_k, device=DEVICE)


def make_position_grid(seqlen_q, seqlen_k, q_offset):
    """Return the queries' positions among the keys, broadcastable to [B, 1, Sq, 1], and the key indices."""
    q_idx, kv_idx = make_index_grid(seqlen_q, seqlen_k)
    offset = torch.as_tensor(seqlen_k - seqlen_q if q_offset is None else q_offset, device=DEVICE)
    return q_idx + offset.view(-1, 1, 1, 1), kv_idx


def randint(low, high, *shape):
    return torch.randint(low, high, shape, device=DEVICE)


def make_run_ids(batch_size, seqlen, run_count):
    """Return the index of each position's run, for about `run_count` runs of random lengths."""
    return (torch.rand(batch_size, seqlen, device=DEVICE) < run_count / max(seqlen, 1)).cumsum(1)


def compare_pairwise(ids):
    """Return a bool [B, 1, S, S] that is True where two positions of `ids` are equal."""
    return (ids[:, :, None] == ids[:, None, :])[:, None]


def make_valid_flags(batch_size, seqlen):
    """Return a bool [B, S] with padding on the left, on the right or in the middle."""
    return (make_run_ids(batch_size, seqlen, 3) + torch.arange(batch_size, device=DEVICE)[:, None]) % 2 == 0


def make_key_padding_mask(batch_size, num_heads, seqlen_q, seqlen_k):
    k_valid = make_valid_flags(batch_size, seqlen_k)
    return bb.masks.key_padding(k_valid), k_valid[:, None, None].expand(-1, -1, seqlen_q, -1)


def make_padding_mask(batch_size, num_heads, seqlen_q, seqlen_k):
    q_valid = make_valid_flags(batch_size, seqlen_q)
    k_valid = make_valid_flags(batch_size, seqlen_k)
    return bb.masks.padding(q_valid, k_valid), q_valid[:, None, :, None] & k_valid[:, None, None]


def make_documents_mask(batch_size, num_heads, seqlen_q, seqlen_k):
    run_ids = make_run_ids(batch_size, seqlen_k, 3)
    # The IDs alternate between two values, because an ID that recurs must start a new document.
    return bb.masks.documents(run_ids % 2 * 2**40), compare_pairwise(run_ids)


def make_prefix_lm_mask(batch_size, num_heads, seqlen_q, seqlen_k, q_offset=None):
    q_position, kv_idx = make_position_grid(seqlen_q, seqlen_k, q_offset)
    lengths = randint(-1, seqlen_k + 2, batch_size)
    return bb.masks.prefix_lm(lengths), (kv_idx <= q_position) | (kv_idx < lengths.view(-1, 1, 1, 1))


def _make_branch_mask(ids, branch):
    q_idx, kv_idx = make_index_grid(ids.shape[1], ids.shape[1])
    is_prompt_or_same_answer = (branch == 0)[:, None, None] | compare_pairwise(branch)
    return bb.masks.shared_prompt(ids, branch), compare_pairwise(ids) & (kv_idx <= q_idx) & is_prompt_or_same_answer


def make_shared_prompt_mask(batch_size, num_heads, seqlen_q, seqlen_k):
    run_ids = make_run_ids(batch_size, seqlen_k, 6)
    return _make_branch_mask(run_ids // 3, run_ids % 3)


def make_interleaved_answers_mask(batch_size, num_heads, seqlen_q, seqlen_k):
    """Return a `shared_prompt` mask whose branches recur, so that intervals cannot express it."""
    ids = make_run_ids(batch_size, seqlen_k, 1)
    branch = make_run_ids(batch_size, seqlen_k, 9) % 3 * -(2**32)
    return _make_branch_mask(ids, branch)


def make_global_window_mask(batch_size, num_heads, seqlen_q, seqlen_k, q_offset=None):
    q_position, kv_idx = make_position_grid(seqlen_q, seqlen_k, q_offset)
    n_global, window = randint(0, seqlen_k // 4 + 2, 2).tolist()
    expected = (q_position < n_global) | (kv_idx < n_global) | ((q_position - kv_idx).abs() <= window)
    return bb.masks.global_window(n_global, window), expected


def get_flashmask_pattern(causal, bound_count):
    def make_flashmask(batch_size, num_heads, seqlen_q, seqlen_k):
        q_idx, kv_idx = make_index_grid(seqlen_q, seqlen_k)
        run_ids = make_run_ids(1, seqlen_k, 3)[0]
        # The keys of a run have nearly the same bounds, so there are empty, partial and full blocks.
        run_bounds = randint(-2, seqlen_q + 3, batch_size, num_heads, seqlen_k + 1, bound_count)
        indices = run_bounds[:, :, run_ids] + randint(0, 3, seqlen_k, bound_count)
        match causal, indices[:, :, None].unbind(4):
            case True, (x0,):
                is_masked = q_idx >= x0
            case True, (x0, x1):
                is_masked = (x0 <= q_idx) & (q_idx < x1)
            case False, (x0, x1):
                is_masked = (q_idx >= x0) | (q_idx < x1)
            case False, (x0, x1, x2, x3):
                is_masked = ((x0 <= q_idx) & (q_idx < x1)) | ((x2 <= q_idx) & (q_idx < x3))
        if causal:
            is_masked = is_masked | (kv_idx > q_idx + seqlen_k - seqlen_q)
        return bb.masks.from_flashmask(indices.int(), causal), ~is_masked

    return make_flashmask


def _make_random_regions(batch_size, num_heads, seqlen_q, seqlen_k):
    """Return a bool [B, H, Sq, Sk] of large rectangles, each of which is all False, all True or random."""
    row_regions = make_run_ids(1, seqlen_q, 2)[0] % 4
    column_regions = make_run_ids(1, seqlen_k, 2)[0] % 4
    probabilities = randint(0, 3, batch_size, num_heads, 4, 4)[:, :, row_regions][..., column_regions] / 2
    return torch.rand(probabilities.shape, device=DEVICE) < probabilities


def make_dense_mask(*shape):
    expected = _make_random_regions(*shape)
    return bb.masks.from_dense(expected.mT.contiguous().mT), expected


def make_function_mask(*shape):
    expected = _make_random_regions(*shape)
    return bb.masks.from_function(lambda b, h, i, j: expected[b, h, i, j], *shape, DEVICE), expected


def make_every_rule_mask(*shape, q_offset=None):
    """Return an intersection that has intervals, windows, segment IDs and a bitmask."""
    mask, expected = make_global_window_mask(*shape, q_offset)
    dense = _make_random_regions(*shape) | _make_random_regions(*shape)
    components = [
        make_prefix_lm_mask(*shape, q_offset),
        make_interleaved_answers_mask(*shape),
        (bb.masks.from_dense(dense), dense),
    ]
    for component, component_expected in components:
        mask = mask & component
        expected = expected & component_expected
    return mask, expected


# These patterns allow `seqlen_q != seqlen_k`.
RECTANGULAR_PATTERNS = {
    "key_padding": make_key_padding_mask,
    "padding": make_padding_mask,
    "prefix_lm": make_prefix_lm_mask,
    "global_window": make_global_window_mask,
    "from_dense": make_dense_mask,
    "from_function": make_function_mask,
    "flashmask_causal_1": get_flashmask_pattern(causal=True, bound_count=1),
    "flashmask_causal_2": get_flashmask_pattern(causal=True, bound_count=2),
    "flashmask_2": get_flashmask_pattern(causal=False, bound_count=2),
    "flashmask_4": get_flashmask_pattern(causal=False, bound_count=4),
}
PATTERNS = RECTANGULAR_PATTERNS | {
    "documents": make_documents_mask,
    "shared_prompt": make_shared_prompt_mask,
    "interleaved_answers": make_interleaved_answers_mask,
    "every_rule": make_every_rule_mask,
}
