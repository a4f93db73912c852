"""Shrinking with gradients, against the least distances of a linear model."""

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images
from tests.optima import best_pixel_margins

IMAGES = random_images(40) // 2 + 64


def least_levels(model, dual):
    scores, weight = model(IMAGES / 255).detach() * 4096, model.weight.detach()
    slopes = (weight - weight[scores.argmax(1)][:, None]).norm(dual, dim=2)
    return ((scores.amax(1, keepdim=True) - scores) / slopes).nan_to_num(1e9).amin(1)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_linf_is_the_least_whole_number_of_levels(scale):
    model = Linear(classes=6)
    result = ea.attack(lambda x: scale * model(x), IMAGES, None, ea.APGD(0.2, shrink=True), 400)
    assert torch.equal(result.distance, least_levels(model, 1).floor() + 1)
    assert (result.first_success < 10).all()


def test_l2_comes_within_the_grids_reach_of_the_least():
    model = Linear(classes=6)
    result = ea.attack(model, IMAGES, None, ea.APGD(3, "l2", shrink=True), 400)
    least = least_levels(model, 2)
    excess = (255 * result.distance / least)[least > 20]
    assert len(excess) > 10 and 1 < excess.min() < excess.max() < 1.03


def test_shrinking_fools_every_image_that_the_plain_attack_does():
    plain, shrunk = (
        ea.attack(Linear(), IMAGES, None, ea.APGD(2 / 255, shrink=s), 200) for s in (False, True)
    )
    assert torch.equal(plain.success, shrunk.success) and 0 < plain.success.sum() < 40


def test_the_fewest_pixels():
    model, images = Linear(), random_images(40)
    possible = torch.stack([best_pixel_margins(model, images, k).amax(1) > 0 for k in range(1, 21)])
    result = ea.attack(model, images, None, ea.SparsePGD(20, shrink=True), 400)
    assert result.success.all() and (result.distance == 21 - possible.sum(0)).float().mean() > 0.9
