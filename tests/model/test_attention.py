"""The CPU's tiles and the GPU's block-sparse mask, against the definition."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from phalanx.distributed.context_parallel import zigzag_spans
from phalanx.distributed.mesh import Axis
from phalanx.model.attention import attend, block_mask, visibility


def by_definition(query, key, value, first, last):
    keys = torch.arange(key.shape[1])
    sees = (keys >= first[..., None]) & (keys <= last[:, None])
    key, value = (each.repeat_interleave(query.shape[2] // each.shape[2], dim=2) for each in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~sees[:, None], -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(("length", "cp"), [(640, Axis()), (1024, Axis(2, 0)), (900, Axis(3, 2))])
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_block_masks_and_tiles_agree_with_the_definition(length, cp, window):
    torch.manual_seed(0)
    spans = zigzag_spans(length, cp)
    positions = torch.tensor([position for span in spans for position in span])
    starts = ((torch.rand(2, length) < 0.003) * torch.arange(length)).cummax(1).values[:, positions]
    first = torch.maximum(starts, positions - (window or length) + 1)
    query, key, value = (
        torch.randn(2, len(positions), 4, 16),
        torch.randn(2, length, 2, 16),
        torch.randn(2, length, 2, 16),
    )

    keys = torch.arange(length)
    sees = (keys >= first[..., None]) & (keys <= positions[:, None])
    expected = by_definition(query, key, value, first, positions)

    torch.testing.assert_close(attend(query, key, value, visibility(spans, positions, starts, window, query)), expected)
    mask = block_mask(first, positions, length)
    heads_first = [each.transpose(1, 2) for each in (query, key, value)]
    torch.testing.assert_close(flex_attention(*heads_first, block_mask=mask, enable_gqa=True).transpose(1, 2), expected)
    # Uncompiled, FlexAttention consults only the mask's function, so the block lists need a check of their own.
    stock = create_block_mask(mask.mask_mod, 2, None, len(positions), length, device="cpu")
    assert (mask.to_dense() >= stock.to_dense()).all()
    for row, block in torch.cartesian_prod(torch.arange(2), torch.arange(mask.kv_indices.shape[2])):
        for column in mask.full_kv_indices[row, 0, block, : mask.full_kv_num_blocks[row, 0, block]]:
            assert sees[row, 128 * block : 128 * block + 128, 128 * column : 128 * column + 128].all()
    assert mask.to_dense().sum() <= 1.5 * stock.to_dense().sum()


@pytest.mark.parametrize("length", [127, 128, 200, 256, 511, 512, 513])
@pytest.mark.parametrize("window", [None, 70])
def test_short_sequences_are_tiled_and_keep_their_values_and_gradients(length, window):
    torch.manual_seed(0)
    inputs = [torch.randn(2, length, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (6, 2, 2)]
    positions = torch.arange(length)
    visible = visibility((range(length),), positions, None, window, inputs[0])
    assert (visible is not None) == (window is not None or 128 <= length <= 512)

    ours, expected = (
        attend(*inputs, visible),
        by_definition(*inputs, positions[None] - (window or length) + 1, positions),
    )
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, inputs, grad)],
        [expected, *torch.autograd.grad(expected, inputs, grad)],
        rtol=0,
        atol=1e-12,
    )


def test_context_ranks_have_equal_causal_work():
    work = {sum(position + 1 for span in zigzag_spans(96, Axis(4, n)) for position in span) for n in range(4)}
    assert work == {96 * 97 // 2 // 4}
