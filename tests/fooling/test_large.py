"""Images of 64 pixels a side, against models whose best image is known."""

import pytest
import torch
import torch.nn.functional as F

import cppn
import evo_attack as ea
from evo_attack.fooling.painting import paint_shapes
from evo_attack.storage import checkpoints

SHAPE = (3, 64, 64)
BLOCKS = torch.randint(2, (1, 3, 4, 4), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
ANYWHERE = F.interpolate(BLOCKS, 64)
REPEATED = F.interpolate(torch.cat([BLOCKS[..., :2], BLOCKS[..., :2].flip(3)], 3), 32).tile(2, 2)


def share_of_optimum(images, planted):
    return (planted * (2 * images - 1)).mean((1, 2, 3))


def reached(encoding, planted, budget):
    def model(x):
        return torch.stack([torch.full((len(x),), -2.0), 5 * share_of_optimum(x, planted)], 1)

    fooled = ea.fool(model, SHAPE, encoding, budget, classes=[1])
    return float(share_of_optimum(fooled.images / 255, planted))


@pytest.mark.parametrize(
    ("encoding", "least"), [(None, 0.55), (ea.Direct(), 0.45), (ea.CPPN(), 0.45)], ids=str
)
def test_a_repeated_pattern_is_found_where_single_values_get_nowhere(encoding, least):
    assert reached(encoding, REPEATED, 1200) > least


def test_single_values_get_nowhere():
    assert reached(ea.Direct(grid=0), REPEATED, 1200) < 0.25


def test_shapes_learns_that_tiles_do_not_pay():
    class AtRandom(ea.Shapes):
        def mutate(self, parents, generation, generator):
            return super().mutate(parents, generation, generator)

    assert reached(ea.Shapes(), ANYWHERE, 3000) > reached(AtRandom(), ANYWHERE, 3000) + 0.05


def test_the_gains_of_siblings_are_all_kept():
    def rows_lit(parents):
        def customise(toolbox):
            def light_a_row_each(images):
                images[range(len(images)), :, range(len(images))] = 255
                return images

            toolbox.register("initialise", lambda count: torch.zeros(count, *SHAPE).byte())
            toolbox.register("mutate", light_a_row_each)

        def model(x):
            return torch.stack([torch.full((len(x),), -2.0), x.mean((1, 2, 3))], 1)

        encoding = ea.Shapes(children=30, parents=parents)
        fooled = ea.fool(model, SHAPE, encoding, generations=3, classes=[1], customise=customise)
        return int(fooled.images[0, 0, :, 0].count_nonzero())

    assert (rows_lit("unfinished"), rows_lit("uniform")) == (30, 2)


@pytest.mark.parametrize("tiling", [-2, 2, -1, 1])
def test_a_shape_is_repeated_and_mirrored_as_its_move_says(tiling):
    moves = torch.tensor([[0.1, 3, 1, 1, 1000, tiling]]).repeat(8, 1)
    grey = torch.full((8, *SHAPE), 128, dtype=torch.uint8)
    painted = paint_shapes(grey, moves, torch.Generator().manual_seed(0)).float()
    assert (painted != 128).flatten(1).any(1).all()
    assert torch.allclose(painted, painted.flip(3), atol=1) == (tiling < 0)
    assert torch.allclose(painted, painted.roll(32, 2), atol=1) == (abs(tiling) == 2)


def test_the_direct_grid_is_refined_and_the_papers_has_none():
    direct, generator = ea.Direct(grid=4, refine_at=10), torch.Generator().manual_seed(0)
    assert [direct.grid_at(at) for at in (9, 10, 39, 40, 160)] == [4, 8, 8, 16, 32]
    coarse = direct.initialise(5, SHAPE, generator)
    for images, cell in ((coarse, 8), (direct.mutate(coarse, 10, generator), 4)):
        assert torch.equal(images, images[..., :32, :32].flip(3).tile(2, 2))
        for side in (cell, 2 * cell):
            blocks = F.interpolate(images[..., ::side, ::side], 64)
            assert torch.equal(images, blocks) == (side == cell)
    noise = ea.Direct.paper().initialise(1, SHAPE, generator)
    assert (noise != noise.roll(1, 3)).float().mean() > 0.98


@pytest.mark.parametrize("access", ["scores", "top1"])
@pytest.mark.parametrize("encoding", [ea.Shapes(), ea.Direct(), ea.CPPN()], ids=str)
def test_a_snapshot_holds_all_that_the_search_has_learned(encoding, access, tmp_path, monkeypatch):
    def model(x):
        return (255 * x[:, :, 5, 5:9]).round().flatten(1) / 64

    def stop(progress):
        if progress.fraction > 0.5:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    options = {"classes": [0, 7, 11], "access": access}
    with pytest.raises(KeyboardInterrupt):
        ea.fool(model, SHAPE, encoding, 160, out=tmp_path, progress=stop, **options)
    resumed = ea.fool(model, SHAPE, encoding, 160, out=tmp_path, **options)
    assert torch.equal(resumed.images, ea.fool(model, SHAPE, encoding, 160, **options).images)
    if isinstance(encoding, ea.CPPN):
        genomes = ea.load_result(tmp_path).genomes
        assert genomes.tiles == 2 and torch.equal(cppn.render(genomes, 64, 64), resumed.images)
