"""With a surrogate that knows the answer, a search must find it in a few queries."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import evo_attack as ea
from evo_attack.data.classes import Classes
from evo_attack.proposals.views import Views
from evo_attack.testing.toys import SHAPE, Linear, random_images
from tests.optima import best_pixel_margins

IMAGES = random_images(32)
NAMES = ["ant", "bee", "cat", "dog"]
ORDER = [2, 0, 3, 1]


def attack(model, method, budget, images=IMAGES, **options):
    return ea.attack(model, images, None, method, budget, surrogate_passes=1, **options)


def leads(model, images):
    """(N, classes, values) each class's weights less the predicted one's, and its margin now."""
    weight = model.weight.detach().double()
    lead = weight[None] - weight[model.predict(images)][:, None]
    return lead, (lead * (images.flatten(1)[:, None] - 128.0)).sum(2)


def within_reach(model, method, share):
    """The images that a change of this share of the bound can fool, black and white aside."""
    lead, margin = leads(model, IMAGES)
    bound = share * method.threat.bound
    if isinstance(method, ea.Linf):
        gain = bound * lead.abs().sum(2)
    else:
        gain = bound * 255 * lead.norm(dim=2)
    return (margin + gain).amax(1) > 0


@pytest.mark.parametrize("method", [ea.Linf(4 / 255), ea.L2(0.2)], ids=str)
@pytest.mark.parametrize(("access", "budget"), [("scores", 25), ("top2", 25), ("label", 80)])
def test_a_twin_finds_a_linear_models_optimum(method, access, budget):
    reachable = within_reach(Linear(), method, 0.8)
    result = attack(Linear(), method, budget, access=access, surrogate=Linear())
    blind = ea.attack(Linear(), IMAGES, None, method, budget, access=access)
    assert result.success[reachable].float().mean() >= 0.9
    assert reachable.sum() >= 10 and blind.success[reachable].float().mean() < 0.6


@pytest.mark.parametrize(("pixels", "access"), [(1, "scores"), (2, "scores"), (2, "label")])
def test_a_twin_finds_the_best_pixels(pixels, access):
    model, images = Linear((3, 32, 32)), random_images(200, (3, 32, 32))
    reachable = best_pixel_margins(model, images, pixels).amax(1) > 0
    result = attack(
        model, ea.Pixel(pixels), 8, images, access=access, surrogate=Linear((3, 32, 32))
    )
    blind = ea.attack(model, images, None, ea.Pixel(pixels), 8, access=access)
    assert result.success.sum() >= 0.85 * reachable.sum() > 1.3 * blind.success.sum()


class Planted(nn.Module):
    """Class 1 wins only if one small square, far from the centre, is nearly all green."""

    def forward(self, x):
        square = x[:, :, 2:6, 25:29].mean((2, 3))
        green = square[:, 1] - square[:, 0] - square[:, 2]
        return torch.stack([torch.zeros_like(green), 8 * (green - 0.3)], 1)


@pytest.mark.parametrize("access", ["scores", "label"])
def test_a_twin_finds_a_planted_square(access):
    images = random_images(6, (3, 32, 32))
    options = {"images": images, "access": access}
    assert attack(Planted(), ea.Patch(4), 40, surrogate=Planted(), **options).success.all()
    assert not ea.attack(Planted(), images, None, ea.Patch(4), 40, access=access).success.any()


class Coarse(nn.Module):
    """Linear in the brightness of 4x4 cells, so that it reads images of any size alike."""

    def __init__(self, then=lambda scores: scores):
        super().__init__()
        self.weight = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))
        self.then = then

    def forward(self, x):
        cells = F.adaptive_avg_pool2d(x.mean(1), 4).flatten(1)
        return self.then(10 * (cells - 0.5) @ self.weight.T)


CELLS = F.interpolate(random_images(48, (1, 4, 4)) // 2 + 64, 24).expand(-1, 3, -1, -1)
VICTIM = ea.load_model(Coarse(), class_names=NAMES)


def fooled_at_once(surrogate, **options):
    result = attack(VICTIM, ea.Linf(24 / 255), 4, CELLS, surrogate=surrogate, **options)
    return int(result.success.sum())


@pytest.mark.parametrize(
    "surrogate",
    [
        ea.load_model(Coarse(), shape=(1, 8, 12)),
        ea.load_model(Coarse(), shape=(3, 40, 40)),
        ea.load_model(lambda x: Coarse()(1 - x / 255), input_range=(255, 0)),
        Coarse(lambda scores: scores.softmax(1)),
        Coarse(lambda scores: scores[:, :, None, None].expand(-1, -1, 3, 3)),
        ea.load_model(Coarse(lambda s: s[:, ORDER]), class_names=[NAMES[at] for at in ORDER]),
        [Coarse(), Coarse()],
    ],
    ids=["small and grey", "large", "inverted", "probabilities", "map", "reordered", "several"],
)
def test_size_preprocessing_and_class_order_do_not_matter(surrogate):
    best = ea.attack(VICTIM, CELLS, None, ea.APGD(24 / 255), 50, target="random").success.sum()
    blind = ea.attack(VICTIM, CELLS, None, ea.Linf(24 / 255), 4, target="random").success.sum()
    assert fooled_at_once(surrogate, target="random") >= max(0.75 * best, 3 * blind, 10)


@pytest.mark.parametrize("target", [None, "random"])
@pytest.mark.parametrize(
    "surrogate",
    [
        Coarse(lambda scores: scores[:, ORDER]),
        ea.load_model(
            Coarse(lambda s: s[:, ORDER]), class_names=["dog", "one", "two", "six"][::-1]
        ),
        lambda x: F.adaptive_avg_pool2d(x.mean(1), 4).flatten(1),
    ],
    ids=["no names", "other names", "no head"],
)
def test_classes_that_cannot_be_matched_are_learned_from_the_images(surrogate, target):
    blind = ea.attack(VICTIM, CELLS, None, ea.Linf(24 / 255), 4, target=target).success.sum()
    assert fooled_at_once(surrogate, target=target) >= max(
        0.5 * fooled_at_once(Coarse(), target=target), 2 * blind
    )


def test_names_match_in_any_wording_and_a_shared_one_keeps_its_place():
    ours = Classes(["crane", "Tabby_Cat", "crane", "tench, Tinca tinca", "unicorn"])
    theirs = Classes(["crane", "tinca tinca", "crane", "tabby, tabby cat"])
    assert ours.places_in(theirs) == [0, 3, 2, 1, -1]


@pytest.mark.parametrize("method", [ea.Linf(5 / 255), ea.L2(0.25)], ids=str)
@pytest.mark.parametrize("kind", ["unrelated", "constant", "not a number"])
def test_a_useless_surrogate_is_soon_left_aside(method, kind):
    other, images = Linear(seed=1), random_images(100)
    surrogate = {
        "unrelated": other,
        "constant": lambda x: 0 * other(x),
        "not a number": lambda x: other(x) * torch.nan,
    }[kind]
    result = attack(Linear(), method, 150, images, surrogate=surrogate)
    blind = ea.attack(Linear(), images, None, method, 150)
    assert result.success.sum() >= blind.success.sum() - 5 and blind.success.sum() > 30
    opening = len(images) * 70
    assert result.surrogate_passes < opening + 0.3 * result.queries.sum()


@pytest.mark.parametrize("method", [ea.Linf(0.5, shrink=True), ea.L2(9, shrink=True)], ids=str)
def test_a_useless_surrogate_does_not_overstate_the_least_distance(method):
    def far_from_the_boundary(x):
        return Linear()(x) + torch.tensor([4, 0, 0, 0])

    result = attack(far_from_the_boundary, method, 300, IMAGES[:7], surrogate=Linear(seed=1))
    blind = ea.attack(far_from_the_boundary, IMAGES[:7], None, method, 300)
    assert result.success.all() and result.distance.mean() < 1.15 * blind.distance.mean()


def test_the_good_one_of_two_surrogates_gets_the_passes():
    good, useless = Linear(), Linear(seed=1)
    reachable = within_reach(Linear(), ea.L2(0.2), 0.8)
    result = attack(Linear(), ea.L2(0.2), 60, surrogate=[useless, good])
    assert result.success[reachable].float().mean() >= 0.9
    assert good.received > 1.2 * useless.received


@pytest.mark.parametrize("access", ["scores", "label"])
@pytest.mark.parametrize("method", [ea.L2(3, shrink=True), ea.Linf(0.2, shrink=True)], ids=str)
def test_a_twin_shrinks_to_the_least_distance(method, access):
    lead, margin = leads(Linear(), IMAGES)
    reach = lead.abs().sum(2) if isinstance(method, ea.Linf) else 255 * lead.norm(dim=2)
    least = (-margin / reach).nan_to_num(torch.inf).amin(1)
    least = least.ceil() if isinstance(method, ea.Linf) else least
    result = attack(Linear(), method, 120, access=access, surrogate=Linear())
    assert result.success.all() and (result.distance / least).median() < 1.25


@pytest.mark.parametrize("access", ["scores", "label"])
@pytest.mark.parametrize("method", [ea.Pixel(6, shrink=True), ea.Patch(4, shrink=True)], ids=str)
def test_paint_shrinks_as_far_as_it_does_blind(method, access):
    options = {"access": access, "target": "random"}
    result = attack(Linear(), method, 80, surrogate=Linear(), **options)
    blind = ea.attack(Linear(), IMAGES, None, method, 80, **options)
    ours, theirs = (r.distance_within(80).clamp(max=9).mean() for r in (result, blind))
    assert ours <= theirs < 9


def test_a_criterion_that_only_raises_an_output_is_followed():
    class Rises(ea.Criterion):
        def margin(self, outputs, goal):
            return outputs[:, 0] - goal.clean[:, 0] - 0.6

    # Four levels on every value raise it by about 0.8.
    assert attack(
        Linear(), ea.Linf(4 / 255), 4, criterion=Rises(), surrogate=Linear()
    ).success.all()


def test_a_target_needs_no_start():
    options = {"access": "label", "target": 1, "images": IMAGES[Linear().predict(IMAGES) == 0]}
    with pytest.warns(ea.EvoAttackWarning, match="no image of their target"):
        assert attack(Linear(), ea.L2(1.5), 100, surrogate=Linear(), **options).success.all()


@pytest.mark.parametrize("criterion", [ea.OutOfTopK(2), ea.LabelCrosses(1)], ids=str)
def test_other_criteria_steer_the_surrogate(criterion):
    method = ea.Linf(5 / 255)
    best = ea.attack(Linear(), IMAGES, None, ea.APGD(5 / 255), criterion=criterion).success.sum()
    result = attack(Linear(), method, 20, criterion=criterion, surrogate=Linear())
    assert result.success.sum() >= 0.75 * best > 3


@pytest.mark.parametrize("wanted", [SHAPE, (1, 5, 20), (3, 30, 3)])
@pytest.mark.parametrize("shape", [SHAPE, (1, 9, 6)])
def test_the_way_back_from_a_view_is_its_gradient(shape, wanted):
    views = Views(shape, wanted, torch.tensor([0.0, 1, 1]), torch.Generator().manual_seed(0))
    change = torch.randn(3, *shape, generator=torch.Generator().manual_seed(1)) / 20
    change -= change.mean((2, 3), keepdim=True)
    weights = torch.randn(3, *wanted, generator=torch.Generator().manual_seed(2))
    there = ((views.of(0.5 + change) - 0.5) * weights).sum((1, 2, 3))
    assert torch.allclose(there, (views.back(weights) * change).sum((1, 2, 3)), atol=1e-4)
    if wanted == shape:
        assert torch.allclose(views.of(0.5 + change)[0], 0.5 + change[0], atol=1e-5)
