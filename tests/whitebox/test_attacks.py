import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import nnls
from torch import nn

import evo_attack as ea
from evo_attack.testing.toys import Linear, convolutional, random_images
from evo_attack.whitebox.universal_patch import pasted_at
from tests.optima import best_pixel_margins

METHODS = [ea.FGSM(), ea.PGD(), ea.SparsePGD(2), ea.LBFGS()]
MIDDLE = random_images(40) // 2 + 64


def least_linf_margins(model, images, levels):
    lead = (model.weight[None] - model.weight[model.predict(images)][:, None]).detach().double()
    return (lead * (images.flatten(1)[:, None] - 128.0)).sum(2) + levels * lead.abs().sum(2)


@pytest.mark.parametrize(
    ("eps", "levels"),
    [(np.float32(8 / 255), 8), (torch.tensor(8 / 255), 8), ("8/255", 8), (0.25, 63), (0.3, 76)],
)
def test_eps_is_whole_levels(eps, levels):
    assert ea.FGSM(eps).threat.bound == levels


@pytest.mark.parametrize(
    ("eps", "message"), [(0.001, "under one"), (8, "8/255"), ("a", "'a'"), (-1, "positive")]
)
def test_a_bad_eps(eps, message):
    with pytest.raises(ea.InputError, match=message):
        ea.PGD(eps)


@pytest.mark.parametrize("target", [None, "random"])
@pytest.mark.parametrize("scale", [1, 2000])
def test_fgsm_takes_a_linear_models_optimal_step(target, scale):
    model = Linear(classes=2)
    result = ea.attack(lambda x: scale * model(x), MIDDLE, None, ea.FGSM(3 / 255), target=target)
    assert torch.equal(result.success, least_linf_margins(model, MIDDLE, 3).amax(1) > 0)
    step = 3 * (model.weight[1 - result.labels] - model.weight[result.labels]).sign()
    change = (result.adversarial.int() - MIDDLE).flatten(1)
    assert 5 < result.success.sum() < 35
    if scale == 1:
        assert ((change == step) | (step == 0))[result.success].all()


@pytest.mark.parametrize("levels", [1, 2, 4])
def test_pgd_fools_exactly_the_images_that_the_linear_optimum_does(levels):
    model = Linear(classes=2)
    result = ea.attack(model, MIDDLE, None, ea.PGD(levels / 255))
    assert torch.equal(result.success, least_linf_margins(model, MIDDLE, levels).amax(1) > 0)
    assert result.queries[result.success].max() < 43 == result.queries[~result.success].min() + 1


def test_pgd_restarts():
    result = ea.attack(Linear(), MIDDLE, None, ea.PGD(1 / 255, steps=5, restarts=3))
    assert (result.queries[~result.success] == 1 + 3 * 6).all()


@pytest.mark.parametrize("classes", [2, 10])
@pytest.mark.parametrize("target", [None, "random"])
def test_lbfgs_finds_a_linear_models_least_distance(classes, target):
    model = Linear(classes=classes)
    result = ea.attack(model, MIDDLE, None, ea.LBFGS(), target=target)
    weight, scores = (
        model.weight.detach().double().numpy(),
        4096 * model(MIDDLE / 255).detach().numpy(),
    )

    def least(image, wanted):
        """The nearest point at which `wanted` beats every class, by the dual of that problem."""
        others = np.arange(classes) != wanted
        normals, gaps = (
            weight[wanted] - weight[others],
            scores[image, others] - scores[image, wanted],
        )
        stacked = np.vstack([normals.T, gaps])
        residual = stacked @ nnls(stacked, np.eye(len(stacked))[-1])[0] - np.eye(len(stacked))[-1]
        return np.linalg.norm(residual[:-1] / residual[-1]) / 192**0.5

    wrong = [
        [t] if target else set(range(classes)) - {y}
        for t, y in zip(result.targets.tolist(), result.labels.tolist(), strict=True)
    ]
    known = torch.tensor([min(least(image, c) for c in wrong[image]) for image in range(40)])
    assert result.success.all() and (known >= 2).sum() > 5
    assert (255 * result.distortion / known)[known >= 2].max() < 1.05


def test_a_flip_below_one_level_survives_the_png(tmp_path):
    def model(x):
        return torch.stack([x.new_zeros(len(x)), 1000 * (x.mean((1, 2, 3)) - 100.3 / 255)], 1)

    images = torch.full((1, 1, 8, 8), 100, dtype=torch.uint8)
    for method in (ea.LBFGS(), ea.PGD(1 / 255)):
        assert ea.attack(model, images, None, method, out=tmp_path / method.name).success.all()
        assert np.mean(Image.open(tmp_path / method.name / "adversarial/000000.png")) > 100.3


@pytest.mark.parametrize("pixels", [1, 3])
def test_sparse_pgd_finds_a_linear_models_best_pixels(pixels):
    model, images = Linear(), random_images(60)
    possible = best_pixel_margins(model, images, pixels).amax(1) > 0
    assert (
        ea.attack(model, images, None, ea.SparsePGD(pixels), 200).success.sum()
        >= 0.95 * possible.sum()
    )


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("squash", [torch.softmax, torch.log_softmax])
def test_probabilities_and_disabled_gradients_change_nothing(method, squash):
    model = Linear()
    expected = ea.attack(model, MIDDLE[:8], None, method, 150)
    with torch.inference_mode():
        result = ea.attack(lambda x: squash(model(x), 1), MIDDLE[:8], None, method, 150)
    assert torch.equal(result.success, expected.success) and result.success.any()


@pytest.mark.parametrize("method", [ea.FGSM(1 / 255), ea.SparsePGD(), ea.LBFGS()], ids=str)
@pytest.mark.parametrize(
    "rounding", [lambda x: (x * 255).round() / 255, lambda x: (x * 255).byte() / 255]
)
def test_zero_gradients_never_read_as_robustness(method, rounding):
    network = convolutional()
    result = ea.attack(lambda x: network(rounding(x)), MIDDLE, None, method, 20)
    assert result.summary()["robust"] == 0 and "gradients were zero" in result.notes[0]


@pytest.mark.parametrize(
    ("method", "twin"), list(zip(METHODS, ["Linf", "Linf", "Pixel", "L2"], strict=True)), ids=str
)
def test_a_model_without_gradients_is_sent_to_the_query_only_method(method, twin):
    network = Linear()
    for model in (lambda x: network(x).detach(), lambda x: x.numpy().reshape(len(x), -1)):
        with pytest.raises(ea.InputError, match=f"query-only method for this threat is {twin}"):
            ea.attack(model, MIDDLE, None, method)


def test_the_patch_is_judged_on_unseen_images_and_saved_with_transparency(tmp_path):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3, bias=False))
    network[2].weight.data = 30 * torch.eye(3)
    images = random_images(40, (3, 24, 24)) // 8 + torch.tensor([110, 100, 100]).byte().view(
        3, 1, 1
    )
    result = ea.attack(network, images, None, ea.UniversalPatch(0.1, 40), target=2, out=tmp_path)
    assert result.index.tolist() == list(range(1, 40, 2)) and result.success.all()
    patch = np.array(Image.open(tmp_path / "patch.png"))
    assert patch[0, 0, 3] == 0 and patch[4, 4].tolist() == [0, 0, 255, 255]
    fooled = [point["fooled"] for point in result.summary()["success_by_area"]]
    assert fooled[0] == 0 and fooled[-1] == 20 and (tmp_path / "success-by-area.png").exists()
    with pytest.raises(ea.InputError, match="one target"):
        ea.attack(network, images, None, ea.UniversalPatch(), target="all")


def test_the_patch_lands_whole_and_anywhere():
    images = torch.zeros(300, 1, 20, 30, dtype=torch.uint8)
    covered = pasted_at(0.1, torch.ones(1, 9, 9), images, torch.Generator().manual_seed(0)) > 0
    assert set(covered.sum((1, 2, 3)).tolist()) <= {59, 60}
    assert covered.any(0).float().mean() > 0.9


@pytest.mark.parametrize(
    "arguments", [("fgsm", "--eps", "40/255"), ("pgd", "--eps", 0.2), ("lbfgs",)]
)
def test_each_has_a_command(command, arguments):
    code, printed, _ = command(
        arguments[0], "demo:mnist", "demo:mnist", "--limit", 6, *arguments[1:]
    )
    assert code == 0 and "RMS distortion" in printed
