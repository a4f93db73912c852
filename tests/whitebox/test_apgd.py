"""APGD against a linear model's optimum, and against traps for plain gradient steps."""

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images

IMAGES = random_images(60) // 2 + 64


@pytest.mark.parametrize(("classes", "scale"), [(2, 1e3), (3, 1), (12, 1e-4)])
@pytest.mark.parametrize(
    ("method", "dual", "radius"), [(ea.APGD(2 / 255), 1, 2), (ea.APGD(0.1, "l2"), 2, 25.5)], ids=str
)
def test_it_fools_what_can_be_fooled(method, dual, radius, classes, scale):
    model = Linear(classes=classes)
    scores, weight = model(IMAGES / 255).detach() * 4096, model.weight.detach()
    slopes = (weight - weight[scores.argmax(1)][:, None]).norm(dual, dim=2)
    reach = (radius * slopes / (scores.amax(1, keepdim=True) - scores)).nan_to_num(0).amax(1)
    result = ea.attack(lambda x: scale * model(x), IMAGES, None, method, 500)
    assert result.success[reach > 1.03].all() and not result.success[reach < 1].any()
    assert 0 < result.success.sum() == 60 - result.summary()["robust"] < 60


def test_it_reaches_a_class_that_the_cross_entropy_overlooks():
    def model(x):
        shift = x.mean((1, 2, 3)) - 128 / 255
        return torch.stack([0 * shift, shift - 0.5, 0 * shift - 9, -30 - 1000 * shift], 1)

    images = torch.full((8, 3, 8, 8), 128, dtype=torch.uint8)
    assert not ea.attack(model, images, None, ea.PGD(8 / 255)).success.any()
    assert (ea.attack(model, images, None, ea.APGD(8 / 255)).predicted == 3).all()


def test_its_step_shrinks_onto_a_narrow_peak():
    peak = torch.linspace(0.4, 0.6, 16).view(1, 1, 4, 4)

    def model(x):
        miss = (x - peak.to(x.device)).abs().mean((1, 2, 3))
        return torch.stack([miss, 0 * miss + 0.005], 1) * 9

    images = torch.full((8, 1, 4, 4), 128, dtype=torch.uint8)
    assert not ea.attack(model, images, None, ea.PGD(0.4)).success.any()
    assert ea.attack(model, images, None, ea.APGD(0.4)).success.all()


def test_steps_that_do_not_fit_the_budget_leave_no_image_robust():
    result = ea.attack(Linear(), IMAGES, None, ea.APGD(1 / 255, steps=50, runs=3), 100)
    assert result.summary()["robust"] == 0 < result.summary()["inconclusive"]
