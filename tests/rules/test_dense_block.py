import random

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from networks import batch_norm_as_dynamo_traces_it, flat, matches_float64  # noqa: F401
from proposals import H100, Case, assert_gated, environment, scattered
from torch import nn

from kopt.graph.cross_compile import cross_compile

RULE = "dense_block"


def unit(c_in, c_out, kernel=3, dilation=1, bias=False, affine=True):
    conv = nn.Conv2d(c_in, c_out, kernel, padding="same", dilation=dilation, bias=bias)
    return [nn.BatchNorm2d(c_in, affine=affine), nn.ReLU(), conv]


class Block(nn.Module):
    def __init__(self, width, growth, count, neck=0, nested=False, **options):
        super().__init__()
        self.nested, self.layers = nested, nn.ModuleList()
        for c_in in range(width, width + count * growth, growth):
            first = unit(c_in, neck, 1, bias=options.get("bias", False)) if neck else []
            self.layers.append(nn.Sequential(*first, *unit(neck or c_in, growth, **options)))

    def forward(self, *features):
        for layer in self.layers:
            joined = torch.cat(features, 1)
            features = (*([joined] if self.nested else features), layer(joined))
        return torch.cat(features, 1)


@pytest.mark.parametrize("seed", range(8))
def test_any_block_matches_float64_and_spreads_no_nan(seed):
    rng, dtype = random.Random(seed), torch.float16 if seed % 4 == 3 else torch.float32
    torch.manual_seed(seed)
    widths = [[5], [200], [3, 70], [400]][seed % 4]
    geometry = {"kernel": rng.choice([3, 3, (1, 3), (5, 1)]), "dilation": rng.choice([1, 2])}
    options = {"neck": 20 * (seed // 4), "nested": seed % 2, "bias": seed % 3 == 0, "affine": seed % 5 > 0}
    block = Block(sum(widths), rng.choice([4, 7, 12]), rng.choice([2, 3]), **geometry, **options).to(dtype)
    size = rng.randint(1, 9), rng.randint(4, 8)
    given = [scattered(rng, 2, width, *size, dtype=dtype).clone() for width in widths]
    given[0][-1, 0, 0, -1] = torch.nan
    (proposal,) = matches_float64(RULE, *flat(block, *given))
    assert f"{len(block.layers)} layers" in proposal.summary


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_weight_that_is_not_finite_meets_the_padding(value):
    torch.manual_seed(0)
    fn, tensors, weights = flat(Block(5, 4, 2), torch.randn(2, 5, 8, 4))
    tensors[-1][1, 2, 0, 0] = value
    case = Case(RULE, fn, tensors, weights, H100)
    replacement = case.replacement()
    (found,) = replacement.run(case.data, replacement.prepare(case.weights))
    assert found[:, -3, 0].isnan().all()
    torch.testing.assert_close(found.double(), case.exact(), rtol=0, atol=1e-2, equal_nan=True)


def test_every_config_gives_the_same_sums():
    torch.manual_seed(0)
    case = Case(RULE, *flat(Block(200, 16, 2), torch.randn(3, 200, 7, 7)), H100)
    replacements = map(case.replacement, case.configs)
    first, *others = (one.run(case.data, one.prepare(case.weights))[0] for one in replacements)
    assert others and all(torch.allclose(first, other, rtol=0, atol=2e-3) for other in others)


def test_it_passes_the_gates():
    torch.manual_seed(0)
    assert_gated(RULE, *flat(Block(16, 8, 2).half(), torch.randn(2, 16, 5, 4).half()), H100)


def test_it_declines_what_it_would_get_wrong():
    def proposes(block=None, after=lambda block, x: block(x), where=H100):
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.block = block or Block(8, 4, 2)

            def forward(self, x):
                return after(self.block, x)

        return bool(Case(RULE, *flat(Model(), torch.randn(2, 8, 4, 4)), where).proposals)

    def in_turn(block, x, join):
        first = block.layers[0](x)
        second = block.layers[1](join(x, first))
        return torch.cat([x, first, second], 1), first

    def changed(**settings):
        block = Block(8, 4, 2)
        block.layers[1][2] = nn.Conv2d(12, 4, 3, **{"padding": 1} | settings)
        return block

    assert proposes(changed(), lambda block, x: in_turn(block, x, lambda *both: torch.cat(both, 1))[0])
    assert not proposes(after=lambda block, x: in_turn(block, x, lambda *both: torch.cat(both, 1)))
    assert not proposes(after=lambda block, x: in_turn(block, x, lambda *both: torch.cat(both[::-1], 1))[0])
    assert not proposes(changed(groups=2))
    assert not proposes(changed(stride=2, padding=3))
    assert not proposes(changed(padding_mode="reflect"))
    assert not proposes(Block(8, 4, 1))
    assert not proposes(where=structs.replace(H100, precision={"matmul": "ieee", "conv": "ieee"}))


@pytest.mark.parametrize(("layers", "size", "outdone"), [(12, 14, True), (12, 128, False), (4, 14, False)])
def test_only_a_long_block_of_small_images_displaces_the_stretch(layers, size, outdone):
    traced = flat(Block(32, 32, layers), torch.empty(4, 32, size, size))
    assert Case(RULE, *traced, H100).proposals
    assert bool(Case("channels_last", *traced, H100).proposals) != outdone


def test_a_block_among_other_layers_leaves_them_their_stretch():
    model = nn.Sequential(*(layer for _ in range(4) for layer in unit(32, 32)), Block(32, 32, 12))
    traced = flat(model, torch.empty(4, 32, 14, 14))
    assert Case(RULE, *traced, H100).proposals and Case("channels_last", *traced, H100).proposals


@pytest.mark.parametrize("nested", [False, True])
def test_a_block_starts_from_a_concatenation_that_others_read(nested):
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.down, self.up = Block(4, 4, 2, nested=nested), Block(24, 4, 2, nested=nested)

        def forward(self, x):
            skip = self.down(x)
            return self.up(torch.cat([F.avg_pool2d(skip, 3, 1, 1), skip], 1))

    torch.manual_seed(0)
    assert len(matches_float64(RULE, *flat(Skipping(), torch.randn(2, 4, 5, 4)))) == 2


def test_a_relu_may_follow_any_op_of_several_results():
    def layer(x, weight):
        return F.conv2d(pair(x)[0].relu(), weight, padding=1)

    @torch.library.custom_op("dense_block::pair", mutates_args=())
    def pair(x: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        return x * 2, x * 3

    pair.register_fake(lambda x=None: (torch.empty_like(x), torch.empty_like(x)))
    assert not Case(RULE, layer, [torch.randn(2, 4, 8, 8), torch.randn(4, 4, 3, 3)], 1, H100).proposals


def test_batches_up_to_a_power_of_two_share_their_code():
    found = [Case(RULE, *flat(Block(800, 32, 2), torch.empty(n, 800, 17, 17)), H100) for n in (15, 13, 11, 9)]
    assert len({case.proposals[0].source.split("def run")[1] for case in found}) == 1


@pytest.mark.parametrize("arch", [80, 86, 90])
def test_every_tile_fits_and_loads_whole_vectors(arch):
    case = Case(RULE, *flat(Block(96, 32, 2), torch.empty(4, 96, 14, 14)), environment(f"sm_{arch}"))
    for config in case.configs:
        _, _, product, total, *_ = cross_compile(case.replacement(config), case.data, case.weights, arch)
        assert product.metadata.shared <= 99 * 1024 and "cp.async.cg" in product.asm["ptx"]
        assert total.asm["ptx"].count("ld.global") == total.asm["ptx"].count("ld.global.v4") == 9


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "neck"), [(torch.float32, 0), (torch.bfloat16, 128)])
def test_realistic_blocks_pass_the_gates_on_a_gpu(dtype, neck):
    torch.manual_seed(0)
    x = F.avg_pool2d(torch.randn(8, 256, 28, 28, device="cuda", dtype=dtype), 2)
    assert_gated(RULE, *flat(Block(256, 32, 4, neck).to("cuda", dtype), x))
