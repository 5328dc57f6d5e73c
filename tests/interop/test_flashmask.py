"""The function with the signature of Paddle's `flashmask_attention`."""

import pytest
import torch

import backburn as bb
from backburn.interop.flashmask import flashmask_attention
from tests.utils.environment import DEVICE
from tests.utils.inputs import make_qkv
from tests.utils.references.attention import attention_reference, compute_key_distances, make_window_mask

SEQLEN = 12


@pytest.mark.parametrize(
    ("causal", "window_size", "window"), [(True, None, None), (True, 2, (2, 2)), (False, (1, 3), (1, 3))]
)
def test_row_indices_and_window_match_reference(causal, window_size, window):
    qkv = make_qkv(SEQLEN, num_heads=4, num_kv_heads=2, head_dim=4, dtype=torch.float64)
    row_indices = torch.randint(SEQLEN + 1, (2, 2, SEQLEN, 2), dtype=torch.int32, device=DEVICE)
    q_idx = torch.arange(SEQLEN, device=DEVICE)[:, None]
    is_after_start = q_idx >= row_indices[:, :, None, :, 0]
    is_before_end = q_idx < row_indices[:, :, None, :, 1]
    is_masked = is_after_start & is_before_end if causal else is_after_start | is_before_end
    window_mask = make_window_mask(compute_key_distances(SEQLEN, SEQLEN, DEVICE, q_offset=None), causal, window)
    options = {"causal": causal, "window_size": window_size, "softmax_scale": 0.4}
    for indices, index_mask in [(row_indices, ~is_masked), (None, torch.ones_like(is_masked))]:
        actual = flashmask_attention(*qkv, indices, return_softmax_lse=True, **options)
        torch.testing.assert_close(actual, list(attention_reference(*qkv, mask=index_mask & window_mask, scale=0.4)))
        assert torch.equal(flashmask_attention(*qkv, indices, dropout=0.5, training=False, **options), actual[0])


def test_seed_and_offset_determine_dropout_mask():
    def run_with_dropout(fixed_seed_offset=None):
        return flashmask_attention(*qkv, dropout=0.5, fixed_seed_offset=fixed_seed_offset, return_seed_offset=True)

    qkv = make_qkv(SEQLEN, head_dim=4, dtype=torch.float64)
    out, seed_offset = run_with_dropout()
    second_out, _ = run_with_dropout()
    assert not torch.equal(out, second_out)
    assert torch.equal(out, bb.attention(*qkv, dropout_p=0.5, seed=seed_offset[0]))
    torch.testing.assert_close(run_with_dropout(seed_offset), [out, seed_offset], rtol=0, atol=0)
    outputs = [run_with_dropout(torch.tensor(pair))[0] for pair in ([1, 0], [0, 1], [1, 1], [2, 0])]
    assert len(torch.stack(outputs).unique(dim=0)) == len(outputs)


def test_paddle_specific_arguments_accept_only_their_defaults():
    qkv = make_qkv(SEQLEN, head_dim=4, dtype=torch.float64)
    assert torch.equal(flashmask_attention(*qkv, name=None, rng_name="", block_mask=None), flashmask_attention(*qkv))
    for name, value in {"name": "attention", "rng_name": "local_seed", "block_mask": torch.ones(1, 1, 1, 1)}.items():
        with pytest.raises(ValueError, match=f"^{name} must be"):
            flashmask_attention(*qkv, **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"startend_row_indices": torch.zeros(2, 1, SEQLEN, 4).long(), "causal": True}, "startend_row_indices"),
        ({"fixed_seed_offset": torch.tensor([0])}, "a seed and an offset"),
        ({"dropout": 2.0, "training": False}, "dropout must be from 0 to 1"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        flashmask_attention(*make_qkv(SEQLEN), **options)
