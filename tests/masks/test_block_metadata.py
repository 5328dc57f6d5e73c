"""The content of the block metadata, the backend that builds it, and its caches. No test here runs attention."""

import pytest
import torch

import backburn as bb
from backburn.masks import block_layout
from backburn.masks.block_layout import BLOCK_PARTIAL, BLOCK_SEGMENTED, get_block_count
from backburn.masks.build import pack_bits
from backburn.masks.slicing import MaskSlicer
from tests.utils.environment import DEVICE, get_skip_reason, run_python
from tests.utils.mask_patterns import (
    PATTERNS,
    RECTANGULAR_PATTERNS,
    get_flashmask_pattern,
    make_documents_mask,
    make_every_rule_mask,
)

needs_triton = pytest.mark.skipif(get_skip_reason("portable") is not None, reason="needs Triton")


def get_indexed_device():
    return torch.empty(0, device=DEVICE).device


def decode_index_lists(block_mask, batch_head_index=0):
    """Return the row lists and the column lists. Each list holds `(block_index, flags)` for its non-empty blocks."""
    row_count = get_block_count(block_mask.seqlen_q)
    column_count = get_block_count(block_mask.seqlen_k)
    pairs = block_mask.block_metadata.flatten(0, 1)[batch_head_index].view(-1, 2)
    row_pairs, column_pairs = pairs.split([row_count * (column_count + 1), column_count * (row_count + 1)])

    def decode_list(prefix_counts, flagged_indices):
        blocks = [divmod(flagged_index, 4) for flagged_index in flagged_indices[: prefix_counts[-1] // 2]]
        for index, prefix_count in enumerate(prefix_counts):
            assert prefix_count == sum(2 * (block < index) + (block == index) for block, _ in blocks)
        return blocks

    row_lists = [decode_list(*x) for x in row_pairs.view(row_count, -1, 2).mT.tolist()]
    column_lists = [decode_list(*x) for x in column_pairs.view(column_count, -1, 2).mT.tolist()]
    return row_lists, column_lists


def compute_expected_lists(dense_mask, block_rows, block_columns):
    """Return `(block_index, is_partial)` for the non-empty blocks in each row of blocks."""
    rows = [row.split(block_columns, 1) for row in dense_mask.split(block_rows)]
    return [[(index, int(not block.all())) for index, block in enumerate(row) if block.any()] for row in rows]


@needs_triton
@pytest.mark.parametrize("name", [name for name in PATTERNS if "causal" not in name])
def test_kernels_list_exactly_the_nonempty_and_partial_blocks(name):
    seqlen_q, seqlen_k = (1100, 400) if name in RECTANGULAR_PATTERNS else (385, 385)
    mask, dense_mask = PATTERNS[name](1, 2, seqlen_q, seqlen_k)
    q_offset = seqlen_k - seqlen_q if mask._follows_q_offset else 0
    with bb.backend("portable"):
        block_mask = mask._get_block_mask(seqlen_q, seqlen_k, dense_mask.device, q_offset=q_offset)
    for head, matrix in enumerate(dense_mask[0]):
        matrix = matrix[:1] if name == "key_padding" else matrix
        for index_lists, expected in zip(decode_index_lists(block_mask, head), (matrix, matrix.T), strict=True):
            actual = [[(block, flags & BLOCK_PARTIAL) for block, flags in blocks] for blocks in index_lists]
            assert actual == compute_expected_lists(expected, 128, 128)
            if name == "shared_prompt":
                assert not any(flags & BLOCK_SEGMENTED for blocks in index_lists for _, flags in blocks)


@needs_triton
def test_long_mask_has_larger_blocks(monkeypatch):
    monkeypatch.setattr(block_layout, "MAX_BLOCK_COUNT", 3)
    with bb.backend("portable"):
        mask, dense_mask = get_flashmask_pattern(causal=False, bound_count=2)(1, 1, 1500, 700)
        row_lists, _ = decode_index_lists(mask._get_block_mask(1500, 700, dense_mask.device))
    assert row_lists == compute_expected_lists(dense_mask[0, 0], 512, 256)


@pytest.mark.gpu
def test_pack_bits_kernel_matches_reference():
    visible = (torch.rand(2, 2, 520, 37, device=DEVICE) < 0.5).mT
    assert torch.equal(pack_bits(visible, "portable"), pack_bits(visible, "reference"))


def test_block_metadata_is_built_once():
    device = get_indexed_device()
    for mask in (make_documents_mask(1, 1, 40, 40)[0], bb.masks.global_window(2, 3)):
        first, second = (mask._get_block_mask(40, 40, device) for _ in range(2))
        assert first.block_metadata is second.block_metadata


def test_plan_mask_passes_opcheck():
    mask, _ = make_every_rule_mask(2, 2, 150, 150)
    torch.library.opcheck(torch.ops.backburn.plan_mask, (*mask._rules, 150, 150, None))


# A mask with a length builds its metadata in the constructor, and one without builds it at its first use.
DIAGONAL_MASK_FACTORIES = {
    "prebuilt": lambda: bb.masks.documents(torch.arange(256, device=DEVICE)[None]),
    "lazy": lambda: bb.masks.global_window(0, 0),
}
EXACT_DIAGONAL_LISTS = [[(0, BLOCK_PARTIAL)], [(1, BLOCK_PARTIAL)]]
CONSERVATIVE_LISTS = [[(0, BLOCK_PARTIAL | BLOCK_SEGMENTED), (1, BLOCK_PARTIAL | BLOCK_SEGMENTED)]] * 2


def get_row_lists(mask):
    return decode_index_lists(mask._get_block_mask(256, 256, get_indexed_device()))[0]


@needs_triton
@pytest.mark.parametrize("name", DIAGONAL_MASK_FACTORIES)
def test_block_metadata_follows_forced_backend(name):
    for backend_name, expected in (("reference", CONSERVATIVE_LISTS), ("portable", EXACT_DIAGONAL_LISTS)):
        with bb.backend(backend_name):
            assert get_row_lists(DIAGONAL_MASK_FACTORIES[name]()) == expected


@needs_triton
def test_reference_backend_launches_no_kernel(monkeypatch):
    monkeypatch.delattr("backburn.masks.kernels.build.launch_kernel")
    with bb.backend("reference"):
        mask, expected = make_every_rule_mask(1, 1, 40, 40)
    assert torch.equal(mask.to_dense(), expected)


@pytest.mark.parametrize("name", DIAGONAL_MASK_FACTORIES)
def test_kernels_do_not_get_cached_conservative_metadata(kernel_backend, name):
    with bb.backend("reference"):
        mask = DIAGONAL_MASK_FACTORIES[name]()
        assert get_row_lists(mask) == CONSERVATIVE_LISTS
    assert get_row_lists(mask) == EXACT_DIAGONAL_LISTS


@pytest.mark.gpu
@pytest.mark.parametrize("name", DIAGONAL_MASK_FACTORIES)
def test_default_backend_does_not_get_cached_conservative_metadata(name):
    with bb.backend("reference"):
        mask = DIAGONAL_MASK_FACTORIES[name]()
        assert get_row_lists(mask) == CONSERVATIVE_LISTS
    assert get_row_lists(mask) == EXACT_DIAGONAL_LISTS


@pytest.mark.gpu
def test_forced_kernels_reuse_metadata_from_default_backend():
    mask = DIAGONAL_MASK_FACTORIES["prebuilt"]()
    expected = mask._get_block_mask(256, 256, mask.device)
    with bb.backend("portable"):
        assert mask._get_block_mask(256, 256, mask.device) is expected


@needs_triton
def test_slicer_caches_metadata_for_each_backend():
    slicer = MaskSlicer(bb.masks.global_window(0, 0), get_indexed_device())
    for backend_name, expected in (("reference", CONSERVATIVE_LISTS), ("portable", EXACT_DIAGONAL_LISTS)):
        block_mask = slicer.slice_mask(range(64, 320), range(64, 320), (0, 0), forced_backend=backend_name)
        assert decode_index_lists(block_mask)[0] == expected


@pytest.mark.slow
def test_forced_kernels_allow_building_a_mask_on_the_cpu():
    """A data loader may build masks inside a `bb.backend` block. The subprocess has no Triton interpreter."""
    script = """
import torch, backburn as bb
with bb.backend("hopper"):
    print(bb.masks.documents(torch.tensor([[0, 1]])).density)
"""
    assert run_python("-c", script) == "0.5\n"
