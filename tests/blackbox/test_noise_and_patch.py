import random

import numpy as np
import pytest
import torch
from deap import cma

import evo_attack as ea
from evo_attack.proposals.grid import onto_sphere
from evo_attack.testing.toys import Linear, random_images
from tests.optima import best_pixel_margins

MIDDLE = random_images(40) // 2 + 64


def reach(model, norm):
    """(N,) how far each image is from a two-class linear model's boundary, in levels."""
    lead = (model.weight[1] - model.weight[0]).detach()
    return ((MIDDLE.flatten(1) - 128.0) @ lead).abs() / lead.norm(norm)


@pytest.mark.parametrize(
    ("options", "share"), [({}, 0.85), ({"target": "random"}, 0.85), ({"access": "label"}, 0.6)]
)
def test_linf_nears_the_linear_optimum(options, share):
    model = Linear(classes=2)
    result = ea.attack(model, MIDDLE, None, ea.Linf(5 / 255), **options)
    needed = reach(model, 1) / 5
    assert result.success[needed < share].all() and not result.success[needed > 1].any()
    assert ((needed > share / 2) & (needed < share)).sum() > 3


@pytest.mark.parametrize(("search", "share"), [("guided", 0.7), ("cma", 0.55)])
def test_l2_nears_the_linear_optimum(search, share):
    model = Linear(classes=2)
    result = ea.attack(model, MIDDLE, None, ea.L2(0.25, search))
    needed = reach(model, 2) / (0.25 * 255)
    assert result.success[needed < share].all() and not result.success[needed > 1].any()
    assert (
        result.success.sum() > ea.attack(model, MIDDLE, None, ea.L2(0.25, "random")).success.sum()
    )


@pytest.mark.parametrize("eps", [0.02, 0.1, 0.5, 3])
def test_a_rounded_change_uses_its_length_without_passing_it(eps):
    images = random_images(20, (3, 16, 16))
    directions = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    lengths = ea.L2().threat.distance(images, onto_sphere(images, directions, eps))
    assert lengths.max() <= eps and lengths.median() > 0.85 * eps


@pytest.mark.parametrize("access", ["scores", "label"])
def test_a_patch_finds_the_one_region_that_matters(access):
    def model(x):
        region = x[:, :, 17:21, 5:9]
        return torch.stack([x.new_ones(len(x)), 5 * (region - 0.5).abs().mean((1, 2, 3))], 1) + 1

    images = torch.full((8, 3, 28, 28), 128, dtype=torch.uint8)
    result = ea.attack(model, images, None, ea.Patch(4), access=access)
    assert result.success.all() and (result.distance == 4).all()


def test_a_patch_learns_its_content():
    pattern = 2.0 * (random_images(1, (3, 4, 4)) > 127) - 1

    def model(x):
        return torch.stack([x.new_full((len(x),), 17), ((x - 0.5) * pattern).sum((1, 2, 3))], 1)

    images = torch.full((6, 3, 4, 4), 128, dtype=torch.uint8)
    assert ea.attack(model, images, None, ea.Patch(4)).success.all()  # 42 of 48 values right
    assert not ea.attack(model, images, None, ea.Patch(4, "random")).success.any()


@pytest.mark.parametrize("hide", [lambda s: s.softmax(1).round(decimals=2), lambda s: s.argmax(1)])
def test_answers_that_show_one_class_get_the_label_search(hide):
    network = Linear(classes=2)
    model = ea.load_model(lambda x: hide(300 * network(x)), class_names=2)
    result = ea.attack(model, MIDDLE, None, ea.Linf(5 / 255))
    assert result.success[reach(network, 1) < 3].all()


def test_shrinking_reaches_the_fewest_pixels_of_a_linear_model():
    model, images = Linear(), random_images(40)
    possible = torch.stack([best_pixel_margins(model, images, k).amax(1) > 0 for k in range(1, 9)])
    fewest = 9 - possible.sum(0)
    plain, shrunk = (ea.attack(model, images, None, ea.Pixel(8, shrink=s)) for s in (False, True))
    assert shrunk.success.sum() >= plain.success.sum() - 1
    assert (shrunk.distance == fewest)[shrunk.success].float().mean() > 0.8
    assert (shrunk.queries[shrunk.distance == 1] < 900).all()


def test_a_stock_deap_strategy_of_ones_own():
    made, states = [], (random.getstate(), np.random.get_state()[1].copy())

    def narrow(genes):
        made.append(cma.Strategy([0.0] * genes, sigma=1.0, lambda_=6))
        return made[-1]

    result = ea.attack(
        Linear(), MIDDLE[:5], None, ea.L2(0.01, "cma"), 40,
        customise=lambda toolbox: toolbox.register("strategy", narrow),
    )  # fmt: skip
    assert [strategy.update_count for strategy in made] == [7] * 5
    assert result.history.select("queries")[:2] == [35, 65]
    assert states[0] == random.getstate() and (states[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize(
    "arguments", [("linf", "--eps", "60/255"), ("l2", "--eps", 4), ("patch", "--size", 10)]
)
def test_each_has_a_command(command, arguments):
    code, printed, _ = command(
        arguments[0], "demo:mnist", "demo:mnist", "--limit", 4, *arguments[1:]
    )
    assert code == 0 and "4 of 4 (100.0%), 95%" in printed


def test_one_unit_of_certain_answers_does_not_pass_for_a_label_only_model():
    network = Linear(classes=2)
    images = MIDDLE[reach(network, 1).argsort()[[0, -1]]]
    result = ea.attack(
        lambda x: (9 * network(x)).softmax(1).round(decimals=2),
        images,
        None,
        ea.L2(),
        30,
        unit_size=1,
    )
    assert result.clean_confidence[0] < 1 == result.clean_confidence[1]


def test_l2_gathers_its_change_where_a_model_ignores_small_ones():
    def model(x):
        lit = (x - 0.3).clamp(min=0).sum((1, 2, 3))
        return torch.stack([0 * lit + 2.5, lit], 1)

    # At best 11 values of 0.6 reach 3.3. Spread over 45 or more, the change has no effect at all.
    images = torch.zeros(12, 1, 28, 28, dtype=torch.uint8)
    assert ea.attack(model, images, None, ea.L2(2), 500).success.all()


def test_a_patch_that_has_stalled_is_painted_afresh_in_another_place():
    signs = torch.randn(16, 8, generator=torch.Generator().manual_seed(0)).sign()

    def model(x):
        """On the left any paint nearly wins. On the right only one pattern does, and wholly."""
        change = 2 * (x[:, 0] - 128 / 255)
        left, right = change[:, :, :8].abs().sum((1, 2)), (change[:, :, 8:] * signs).sum((1, 2))
        return torch.stack([0 * left + 8.5, 0.8 * left + right], 1)

    images = torch.full((24, 1, 16, 16), 128, dtype=torch.uint8)
    early, late = ea.attack(model, images, None, ea.Patch(3), 2500).success_within([150, 2500])
    assert early < 0.1 and late > 0.4
