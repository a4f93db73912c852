"""What the noise searches learn from their answers."""

import pytest
import torch
import torch.nn.functional as F

import evo_attack as ea
from evo_attack.proposals.choices import Choices
from evo_attack.proposals.slopes import Slopes


def cosine_after(queries, truth, offspring):
    generator, slopes = torch.Generator().manual_seed(0), Slopes(truth)
    for _ in range(queries // offspring):
        steps = torch.randn(len(truth), offspring, truth[0].numel(), generator=generator)
        changes = (steps @ truth.flatten(1)[:, :, None])[:, :, 0]
        slopes.learn(steps, changes, changes.isfinite(), torch.ones_like(truth[:, :1]))
    return F.cosine_similarity(slopes.mean.flatten(1), truth.flatten(1)).mean()


@pytest.mark.parametrize("offspring", [1, 8])
def test_the_estimate_reaches_a_linear_models_gradient(offspring):
    truth = torch.randn(20, 3, 4, 5, generator=torch.Generator().manual_seed(1))
    assert cosine_after(800, truth, offspring) > 0.99


def test_a_smooth_gradient_is_learned_from_few_answers():
    coarse = torch.randn(50, 1, 4, 4, generator=torch.Generator().manual_seed(1))
    truth = F.interpolate(coarse, (32, 32), mode="bicubic").expand(-1, 3, -1, -1)
    # Summing 100 slopes in 3,072 dimensions gives 0.18.
    assert cosine_after(100, truth, 1) > 0.55


def test_the_spectrum_does_not_collapse_into_the_band_that_the_steps_favour():
    generator = torch.Generator().manual_seed(1)
    truth = torch.randn(50, 1, 28, 28, generator=generator)
    slopes = Slopes(truth)
    for _ in range(600):
        coarse = torch.randn(50, 1, 14, 14, generator=generator)
        steps = F.interpolate(coarse, 28, mode="bilinear").flatten(2)
        changes = (steps @ truth.flatten(1)[:, :, None])[:, :, 0]
        changes += changes.std() * torch.randn(50, 1, generator=generator)
        slopes.learn(steps, changes, changes.isfinite(), torch.ones_like(truth))
    assert slopes._powers[:6].min() > 0.3


def test_each_search_comes_to_choose_what_pays_for_it():
    choices = Choices(2, [(0, 1, 2)], torch.Generator().manual_seed(0))
    best = torch.tensor([[0], [2]])
    for _ in range(100):
        pays = choices.draw(4)[:, :, 0] == best
        choices.learn(pays.float(), torch.ones_like(pays))
    assert ((choices.draw(200)[:, :, 0] == best).float().mean(1) > 0.75).all()


@pytest.mark.parametrize("method", [ea.Linf(0.1), ea.L2(1.6)], ids=str)
def test_a_search_that_has_stalled_starts_again(method):
    def model(x):
        """Brightening leads to a plateau that is as near at first as the way to success."""
        shift = (x.mean((1, 2, 3)) - 128 / 255) * 10
        return torch.stack(
            [0 * shift + 0.6, shift.abs().where(shift < 0, shift.clamp(max=0.55))], 1
        )

    images = torch.full((60, 1, 16, 16), 128, dtype=torch.uint8)
    # Each start is a toss of a coin. Without restarts L-infinity ends at about two thirds.
    early, late = ea.attack(model, images, None, method, 3000).success_within([100, 3000])
    assert early < 0.7 and late > 0.85
