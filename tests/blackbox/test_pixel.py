import pytest
import torch

import evo_attack as ea
from evo_attack.proposals.painting import paint
from evo_attack.testing.toys import Linear, random_images
from tests.optima import best_pixel_margins


@pytest.mark.parametrize(
    ("method", "budget"),
    [(ea.Pixel(1), 150), (ea.Pixel(3), 500), (ea.Pixel(6), 800), (ea.Pixel(1, "de", 60), 4000)],
)
def test_nearly_every_image_that_can_be_fooled_is(method, budget):
    model, images = Linear(), random_images(100)
    possible = best_pixel_margins(model, images, method.pixels).amax(1) > 0
    result = ea.attack(model, images, None, method, budget)
    assert not (result.success & ~possible).any()
    assert result.success.sum() >= 0.9 * possible.sum() > 20


def test_one_pixel_tries_every_corner_once_and_then_goes_on():
    model, images = Linear(), random_images(30)
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0].cpu()))
    result = ea.attack(model, images, budget=800)
    distinct = len({image.numpy().tobytes() for image in seen})
    assert distinct == len(seen) - result.success.sum()
    assert torch.equal(result.success, best_pixel_margins(model, images, 1).amax(1) > 0)
    assert (result.queries[~result.success] == 799).all() and not result.notes


@pytest.mark.parametrize(("channels", "colour", "reach"), [(1, [77], 0), (3, [90, 170, 40], 50)])
def test_one_pixel_finds_a_colour_that_is_no_corner(channels, colour, reach):
    def model(x):
        gap = (x[:, :, 1, 2] * 255 - torch.tensor(colour)).abs().amax(1)
        return torch.stack([torch.full_like(gap, -reach - 0.5), -gap], 1)

    assert ea.attack(model, torch.zeros(1, channels, 4, 4), budget=5000).success.all()


def test_every_candidate_was_tried_only_when_every_level_was():
    seen = set()

    def model(x):
        seen.update(map(tuple, (x * 255).round().flatten(1).tolist()))
        return torch.stack([x.new_full((len(x),), 9), x.mean((1, 2, 3))], 1)

    result = ea.attack(model, torch.zeros(1, 1, 2, 2), budget=5000)
    assert result.detail == ["every candidate was tried"] and len(seen) == 1 + 4 * 255
    assert ea.attack(model, torch.zeros(1, 1, 2, 2), budget=500).detail == [""]


@pytest.mark.parametrize("background", [0, 0.01])
@pytest.mark.parametrize("pixels", [1, 3])
@pytest.mark.parametrize("place", [(0, 0), (0, 31), (31, 0), (31, 31), (0, 13), (20, 31), (9, 17)])
def test_a_planted_pixel_is_found(place, pixels, background):
    images = random_images(3, (3, 32, 32)) // 4
    texture = Linear((3, 32, 32), classes=1)

    def model(x):
        weak = 20 * (x[:, :, place[0], place[1]].mean(1) - 0.6).relu()
        return torch.stack([torch.full_like(weak, 4), weak + background * texture(x)[:, 0]], 1)

    result = ea.attack(model, images, None, ea.Pixel(pixels))
    assert result.success.all()
    assert (result.adversarial[:, :, place[0], place[1]] == 255).all()


def test_guidance_beats_blind_search_on_a_real_network():
    guided, blind = (
        ea.attack("demo:cifar10", "demo:cifar10", None, ea.Pixel(3, search), budget, limit=40)
        for search, budget in (("guided", 60), ("random", 240))
    )
    assert guided.success.sum() > blind.success.sum() > 0


def test_reaching_another_wrong_class_is_no_targeted_success():
    def model(x):
        return torch.stack([x.new_ones(len(x)), 9 * x.flatten(1).amax(1), -x.new_ones(len(x))], 1)

    images = torch.zeros(1, 1, 6, 6)
    assert ea.attack(model, images, [0], target=1).success.all()
    result = ea.attack(model, images, [0], target=2)
    assert not result.success.any() and result.predicted.item() == 0


def test_an_image_of_the_target_class_is_left_out_of_the_rate():
    model, images = Linear(), random_images(20)
    labels = model.predict(images)
    summary = ea.attack(model, images, labels, budget=20, target=2).summary()
    assert summary["clean_accuracy"] == 1
    assert summary["attacked"] == (labels != 2).sum() < 20


def test_all_targets_make_one_row_per_pair():
    result = ea.attack(Linear(), random_images(5), budget=20, target="all", unit_size=2)
    assert result.index.tolist() == [index for index in range(5) for _ in range(3)]
    classes = torch.cat([result.targets.view(5, 3), result.labels[::3, None]], 1)
    assert (classes.sort(1).values == torch.arange(4)).all()


@pytest.mark.parametrize("method", [ea.Pixel(1), ea.Pixel(2), ea.Pixel(1, "de", 30)])
def test_confidence_goes_on_after_the_flip(method):
    def model(x):
        return torch.stack([x.new_ones(len(x)), 2 * x.amax((1, 2, 3)) + 6 * x[:, 0, 1, 2]], 1) + 1

    images = torch.zeros(4, 1, 6, 6)
    reached = ea.attack(model, images, None, method, confidence=0.99)
    assert (reached.confidence >= 0.99).all() and (reached.queries < 900).all()
    short = ea.attack(model, images, None, method, confidence=0.9999)
    assert short.success.all() and (short.confidence > 0.99).all()


def test_an_operator_can_be_swapped_the_deap_way():
    def stand_still(toolbox):
        toolbox.register("mutate", lambda population: population)

    model = Linear()
    seen = set()
    model.register_forward_pre_hook(lambda _, x: seen.update(i.numpy().tobytes() for i in x[0]))
    result = ea.attack(model, random_images(1), None, ea.Pixel(1, "de", 5), customise=stand_still)
    assert len(seen) == 6
    assert result.history.select("queries")[:3] == [6, 11, 16]


@pytest.mark.parametrize("gene", [-1e-3, 0.0, 8.0, 300.0, torch.inf, torch.nan])
def test_genes_past_their_bounds_still_render(gene):
    def stray(toolbox):
        toolbox.register("mutate", lambda population: torch.full_like(population, gene))

    result = ea.attack(Linear(), random_images(), None, ea.Pixel(2, "de", 4), 20, customise=stray)
    assert ea.Status.ERROR not in result.status


def test_the_later_of_two_colours_at_one_position_holds():
    colours = torch.tensor([[[1], [2], [3]]], dtype=torch.uint8)
    image = paint(torch.zeros(1, 1, 2, 2, dtype=torch.uint8), torch.tensor([[3, 0, 3]]), colours)
    assert image.flatten().tolist() == [2, 0, 0, 3]


@pytest.mark.parametrize("pixels", [1, 2, 4])
def test_tiny_images(pixels):
    shape = (1, 2, 2)
    result = ea.attack(Linear(shape), random_images(9, shape), None, ea.Pixel(pixels))
    assert result.success.any() and ea.Status.ERROR not in result.status
