"""The six promises, and the need for evidence, held against every method."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.methods import METHODS
from tests.toys import Linear, convolutional, random_images, same_results


def fits_two_by_two(change):
    places = [image.any(0).nonzero() for image in change]
    return torch.tensor([not len(p) or (p.amax(0) - p.amin(0)).max() < 2 for p in places])


# Each with a check of its bound that does not use the package's own.
CASES = {
    "one pixel": (ea.Pixel(1), lambda change: change.any(1).sum((1, 2)) <= 1),
    "few pixels": (ea.Pixel(3), lambda change: change.any(1).sum((1, 2)) <= 3),
    "pixel de": (ea.Pixel(2, "de", 12), lambda change: change.any(1).sum((1, 2)) <= 2),
    "pixel random": (ea.Pixel(3, "random"), lambda change: change.any(1).sum((1, 2)) <= 3),
    "pixel shrink": (ea.Pixel(4, shrink=True), lambda change: change.any(1).sum((1, 2)) <= 4),
    **{
        f"linf {search}": (
            ea.Linf(9 / 255, search),
            lambda change: change.abs().amax((1, 2, 3)) <= 9,
        )
        for search in ("guided", "random")
    },
    "linf labels": (ea.Linf(9 / 255), lambda change: change.abs().amax((1, 2, 3)) <= 9),
    **{
        f"l2 {search}": (
            ea.L2(0.6, search),
            lambda change: (change / 255).flatten(1).norm(dim=1) <= 0.6,
        )
        for search in ("guided", "cma", "random")
    },
    **{
        f"patch {search}": (ea.Patch(2, search), fits_two_by_two) for search in ("guided", "random")
    },
    "fgsm": (ea.FGSM(6 / 255), lambda change: change.abs().amax((1, 2, 3)) <= 6),
    "pgd": (ea.PGD(6 / 255, 8, 2), lambda change: change.abs().amax((1, 2, 3)) <= 6),
    "sparse pgd": (ea.SparsePGD(2), lambda change: change.any(1).sum((1, 2)) <= 2),
    "lbfgs": (ea.LBFGS(0.5), lambda change: (change / 255).flatten(1).norm(dim=1) <= 0.5),
    "universal patch": (ea.UniversalPatch(0.2, 12), lambda change: change.any(1).sum((1, 2)) <= 12),
}
BUDGET = 150
pytestmark = pytest.mark.parametrize("name", CASES)


def run(name, model, images, labels=None, **options):
    if name == "linf labels":
        options |= {"access": "label", "target": None}
    if name == "universal patch":  # one target for all, and every second image is for training
        images = images.repeat_interleave(2, 0)
        labels = None if labels is None else labels.repeat_interleave(2)
        options["target"] = 1 if options.get("target") else None
    return ea.attack(model, images, labels, CASES[name][0], **{"budget": BUDGET} | options)


def test_every_method_is_under_contract(name):
    assert {type(method) for method, _ in CASES.values()} == set(METHODS)


@pytest.mark.parametrize("target", [None, "random", "all"])
def test_successes_are_real(name, target, tmp_path):
    model, images = Linear(), random_images(24)
    result = run(name, model, images, target=target, out=tmp_path)
    originals, success = images[result.index // (1 + (name == "universal patch"))], result.success
    assert success.any()
    assert result.adversarial.dtype == torch.uint8
    assert CASES[name][1](result.adversarial.int() - originals.int()).all()
    assert torch.equal(result.adversarial[~success], originals[~success])
    saved = [np.array(Image.open(path)) for path in sorted(tmp_path.glob("adversarial/*.png"))]
    reloaded = torch.from_numpy(np.stack(saved)).permute(0, 3, 1, 2)
    assert torch.equal(reloaded, result.adversarial[success])
    assert torch.equal(model.predict(result.adversarial), result.predicted)
    assert (result.predicted != result.labels)[success].all()
    if target and name != "linf labels":
        assert torch.equal(result.predicted[success], result.targets[success])
    confidence = model(result.adversarial / 255).softmax(1).amax(1)
    assert torch.allclose(result.confidence, confidence)


@pytest.mark.parametrize("budget", [1, 2, 3, 37, BUDGET])
@pytest.mark.parametrize("target", [None, "all"])
def test_every_query_is_counted(name, budget, target):
    model = Linear()
    result = run(name, model, random_images(), budget=budget, target=target)
    assert result.queries.sum() + sum(result.overhead.values()) == model.received
    assert result.queries.min() >= 1 and result.queries.max() <= budget
    assert result.overhead == {} or name == "universal patch"
    assert ea.Status.ERROR not in result.status


def test_a_fooled_image_stops_spending(name):
    result = run(name, Linear(), random_images(24))
    assert result.queries[result.success].min() < BUDGET / 2


@pytest.mark.parametrize("most", [1, 5, 9, 30])
def test_max_queries_caps_the_run_and_calls_nothing_robust(name, most):
    model = Linear()
    if name == "universal patch":
        most += sum(run(name, Linear(), random_images(24)).overhead.values())
    result = run(name, model, random_images(24), max_queries=most, unit_size=10)
    assert result.queries.sum() + sum(result.overhead.values()) == model.received <= most
    assert result.status[-1] == ea.Status.ERROR
    assert result.summary()["robust"] == result.status.count(ea.Status.BUDGET_SPENT)
    assert any("max_queries" in note for note in result.notes)


def test_rates_name_their_denominator(name):
    model, images = Linear(), random_images(24)
    labels = model.predict(images)
    labels[:4] = (labels[:4] + 1) % 4
    result = run(name, model, images, labels)
    summary, fooled = result.summary(), int(result.success.sum())
    assert result.status[:4] == [ea.Status.ALREADY_WRONG] * 4
    assert result.queries[:4].tolist() == [1] * 4
    assert summary["clean_accuracy"] == 20 / 24
    assert summary["success_rate"] == fooled / 20
    assert summary["robust_accuracy"] == (0 if "random" in name else 20 - fooled) / 24
    assert summary["robust"] + summary["inconclusive"] == 20 - fooled
    assert summary["budget"] == BUDGET


@pytest.mark.parametrize("cause", ["blind", "never begun", "noise"])
def test_a_search_without_evidence_is_never_robust(name, cause):
    network, images = Linear(), random_images(4)
    lead = 50 * torch.eye(4)[0]
    models = {
        "blind": lambda x: lead + 0 * network(x),
        "never begun": network,
        "noise": lambda x: lead + 0 * network(x) + torch.randn(len(x), 4),
    }
    budget = 2 if cause == "never begun" else BUDGET
    result = run(name, models[cause], images, budget=budget)
    # Zero gradients are an error of their own.
    is_error = cause != "never begun" and CASES[name][0].needs_gradients
    assert result.status == [ea.Status.ERROR if is_error else ea.Status.INCONCLUSIVE] * 4
    assert result.summary()["robust"] == 0 and all(result.detail)


@pytest.mark.parametrize("fails", [False, True])
def test_the_users_things_come_back_untouched(name, fails):
    model, images = convolutional().train(), random_images() / 255
    model[3].eval()
    model[5].weight.grad = torch.ones_like(model[5].weight)
    model[0].bias.requires_grad_(False)
    calls = []

    def meddle(module, inputs):
        calls.append(random.random() + np.random.rand() + torch.rand(()))
        if fails and len(calls) > 2:
            raise RuntimeError("broken")

    model.register_forward_pre_hook(meddle)
    before = copy.deepcopy(model.state_dict()), images.clone()
    storage = [(weight.data_ptr(), weight.stride()) for weight in model.parameters()]
    generators = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()
    if fails:
        with pytest.raises(ea.ModelError, match="broken"):
            run(name, model, images)
    else:
        run(name, model, images)
    assert all(torch.equal(value, before[0][key]) for key, value in model.state_dict().items())
    assert storage == [(weight.data_ptr(), weight.stride()) for weight in model.parameters()]
    assert [layer.training for layer in model] == [True, True, True, False, True, True]
    assert [weight.requires_grad for weight in model[0].parameters()] == [True, False]
    assert model[0].weight.grad is None and (model[5].weight.grad == 1).all()
    assert torch.equal(images, before[1])
    assert random.getstate() == generators[0]
    assert (np.random.get_state()[1] == generators[1]).all()
    assert torch.equal(torch.get_rng_state(), generators[2])


def test_a_seed_fixes_the_result_whatever_the_batch_size(name):
    images = random_images(12)
    first = run(name, Linear(), images, seed=3, unit_size=5, target="random")
    for batch_size in (1, 7):
        model = Linear()
        again = run(
            name, model, images, seed=3, unit_size=5, target="random", batch_size=batch_size
        )
        assert same_results(first, again)
        assert max(model.calls) <= batch_size
    if name not in ("fgsm", "lbfgs"):  # which draw nothing
        assert not same_results(*(run(name, Linear(), images, seed=seed) for seed in (3, 4)))


def test_a_unit_does_not_depend_on_the_others(name):
    if name == "universal patch":
        pytest.skip("its units share one patch")
    images = random_images(10)
    changed = torch.cat([random_images(5, seed=1), images[5:]])
    first, second = (run(name, Linear(), batch, unit_size=5) for batch in (images, changed))
    assert torch.equal(first.adversarial[5:], second.adversarial[5:])
    assert torch.equal(first.queries[5:], second.queries[5:])


def test_preprocessing_belongs_to_the_model(name):
    network, images = Linear(), random_images(12)
    model = ea.load_model(lambda x: network(x / 4 + 0.5), mean=0.5, std=0.25, shape=(3, 8, 8))
    assert torch.equal(run(name, model, images).success, run(name, Linear(), images).success)


@pytest.mark.parametrize(("shape", "classes"), [((1, 6, 9), 2), ((3, 7, 5), 3)])
def test_grey_and_oblong_images_and_few_classes(name, shape, classes):
    model, images = Linear(shape, classes), random_images(24, shape)
    result = run(name, model, images)
    assert result.success.any()
    assert torch.equal(model.predict(result.adversarial) != result.labels, result.success)


def test_every_tensor_is_made_on_the_runs_device(name):
    model, images = Linear(), random_images()
    expected = run(name, model, images, target="random", device="cpu")
    # A tensor made without a device would land on `meta`, as it would on the CPU in a GPU run.
    with torch.device("meta"):
        assert same_results(run(name, model, images, target="random", device="cpu"), expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu(name):
    model, images = Linear(), random_images(24)
    result = run(name, model, images)
    assert result.settings["device"].startswith("cuda") and not model.weight.is_cuda
    assert (
        result.success.any()
        and result.queries.sum() + sum(result.overhead.values()) == model.received
    )
    assert torch.equal(model.predict(result.adversarial) != result.labels, result.success)
    assert same_results(result, run(name, model, images, batch_size=7))


def test_a_finished_unit_frees_its_search_without_the_garbage_collector(name):
    searches = []
    gc.disable()
    try:
        run(
            name, Linear(), random_images(), unit_size=2,
            customise=lambda toolbox: searches.append(weakref.ref(toolbox.update.func.__self__)),
        )  # fmt: skip
        assert len(searches) == 3 and not any(search() for search in searches)
    finally:
        gc.enable()
