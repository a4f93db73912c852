import pytest
import torch

from evo_attack.proposals import strokes as columns
from evo_attack.proposals.grid import onto_sphere
from evo_attack.proposals.strokes import Strokes
from evo_attack.testing.toys import random_images

SHAPE = (3, 12, 20)


def brush(searches=1):
    return Strokes(searches, SHAPE, torch.Generator().manual_seed(0))


def stroke(**values):
    genes = torch.zeros(1, 11)
    usual = {"ROW": 0.5, "COLUMN": 0.5, "HEIGHT": 4, "WIDTH": 8, "INVERTED": -1, "PHASE": 0.05}
    for name, value in (usual | values).items():
        genes[0, getattr(columns, name)] = value
    return genes


def test_a_stroke_paints_its_wave_inside_its_rectangle_alone():
    blank = torch.zeros(1, *SHAPE, dtype=torch.int8)
    painted = brush().painted(blank, stroke(ACROSS=0.25, INVERTED=1))[0]
    inside = painted[:, 4:8, 6:14]
    assert painted.abs().sum() == inside.abs().sum() == 3 * 4 * 8
    assert (inside[:, :, 2:] == -inside[:, :, :-2]).all() and (inside == inside[:, :1]).all()
    assert (inside[0] == inside[2]).all() and (inside[0] == -inside[1]).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("values", "changed"),
    [({}, [32, 32, 32]), ({"FLIPS": 1}, [32, 32, 32]), ({"FLIPS": 1, "INVERTED": 2}, [0, 0, 32])],
)
def test_a_flat_stroke_or_a_flip_always_changes_something(sign, values, changed):
    signs = torch.full((1, *SHAPE), sign, dtype=torch.int8)
    painted = brush().painted(signs, stroke(ROW=0.99, COLUMN=0, **values))
    assert (painted == -signs).sum((0, 2, 3)).tolist() == changed and (painted.abs() == 1).all()


def test_rewarded_textures_and_places_are_drawn_more():
    learner = brush(searches=4)

    def rewarded(strokes):
        return (strokes[:, :, columns.TEXTURE] == 2) & (strokes[:, :, columns.COLUMN] < 0.5)

    before = rewarded(learner.draw(500, 0.1)).float().mean()
    for _ in range(30):
        strokes = learner.draw(20, 0.1)
        learner.learn(strokes, rewarded(strokes).float(), torch.ones(4, 20, dtype=torch.bool))
    assert rewarded(learner.draw(500, 0.1)).float().mean() > 0.6 > 5 * before


@pytest.mark.parametrize("eps", [0.01, 0.1, 1, 3])
def test_a_direction_is_followed_nearly_to_the_bound_and_never_past_it(eps):
    images = random_images(50)
    directions = torch.randn(images.shape, generator=torch.Generator().manual_seed(1))
    lengths = ((onto_sphere(images, directions, eps) - images.float()) / 255).flatten(1).norm(dim=1)
    assert lengths.max() <= eps and lengths.median() > 0.85 * eps
