"""Criteria, against what is known to be possible on a linear model."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images, same_results

IMAGES = random_images(24) // 2 + 64  # no value is near enough to black or white to be clipped
SEARCHES = [ea.Linf(4 / 255), ea.FGSM(4 / 255), ea.PGD(4 / 255)]


def scores(model, images):
    return model(images / 255).detach()


def reach(model, levels):
    """How far each output can move within L-infinity."""
    return levels * model.weight.detach().abs().sum(1) / 4096


@dataclass(frozen=True)
class Rises(ea.Criterion):
    by: float

    def margin(self, outputs, goal):
        return outputs.flatten(1)[:, -1] - goal.clean.flatten(1)[:, -1] - self.by


@pytest.mark.parametrize("method", SEARCHES, ids=str)
@pytest.mark.parametrize("form", [lambda s: s, torch.sigmoid], ids=["logits", "probabilities"])
def test_a_label_crosses_its_threshold_wherever_it_can(method, form):
    model = Linear()
    criterion = ea.LabelCrosses(2, threshold=0.7)
    result = ea.attack(lambda x: form(model(x)), IMAGES, None, method, 3000, criterion=criterion)
    limit = torch.tensor(0.7).logit()
    before, after = (scores(model, images)[:, 2] - limit for images in (IMAGES, result.adversarial))
    assert torch.equal(result.success, before * after < 0)
    share = before.abs() / reach(model, 4)[2]
    assert result.success[share < 0.9].all() and (share < 0.9).sum() > 4
    assert (share > 1).any() and result.summary()["robust"] == (~result.success).sum()


def test_multi_label_truth_and_names(tmp_path):
    network = Linear()
    model = ea.load_model(network, class_names="cat,dog,sky,sea")
    truth = scores(network, IMAGES) > 0
    truth[:3, 1] ^= True
    run = partial(ea.attack, model, IMAGES, truth.int().numpy(), ea.PGD(60 / 255))
    result = run(criterion="label:dog", out=tmp_path)
    assert result.status == [ea.Status.ALREADY_WRONG] * 3 + [ea.Status.FOOLED] * 21
    assert result.summary()["clean_accuracy"] == 21 / 24
    assert "label dog crossing 0.5" in (tmp_path / "report.html").read_text()
    assert run(criterion="label:sky").success.all()
    anything = run(criterion=ea.LabelCrosses(threshold=[0.5] * 4))
    assert ((scores(network, anything.adversarial) > 0) != truth).any(1).all()


@pytest.mark.parametrize(
    "method", [*SEARCHES, ea.LBFGS(0.3), ea.L2(0.3), ea.Pixel(2), ea.Patch(2)], ids=str
)
@pytest.mark.parametrize(("classes", "k"), [(10, 3), (200, 8)])
def test_the_true_class_leaves_the_top_k(method, classes, k):
    model = Linear(classes=classes)
    ranked = scores(model, IMAGES).argsort(1, descending=True)
    labels = torch.cat([ranked[:2, k], ranked[2:12, k - 1], ranked[12:, 0]])
    result = ea.attack(model, IMAGES, labels, method, 300, criterion=ea.OutOfTopK(k))
    after = scores(model, result.adversarial)
    outside = (after > after.gather(1, labels[:, None])).sum(1) >= k
    assert result.status[:2] == [ea.Status.ALREADY_WRONG] * 2 and result.success[2:12].all()
    assert torch.equal(outside[2:], result.success[2:])


def test_top_k_needs_answers_that_show_k_classes():
    model, criterion = Linear(classes=30), ea.OutOfTopK(7)
    run = partial(ea.attack, images=IMAGES, method=ea.Linf(30 / 255), criterion=criterion)
    assert run(model, access="top7").success.all()
    with pytest.raises(ea.Unsupported, match="top6"):
        run(model, access="top6")

    def three_shown(x):
        shares = model(x).softmax(1)
        return shares * (shares >= shares.topk(3).values[:, -1:])

    with pytest.raises(ea.Unsupported, match="at most 3 classes"):
        run(three_shown)


def test_a_class_that_rounding_ties_at_the_bottom_is_not_robust():
    def rounded(x):
        own = (0.6 - 9 * x.mean((1, 2, 3))).clamp(min=0).round(decimals=2)
        return torch.stack([own, (1 - own) * 0.7, (1 - own) * 0.3, 0 * own, 0 * own], 1)

    result = ea.attack(rounded, 0 * IMAGES[:4], None, ea.Pixel(6), 99, criterion="top3")
    assert result.status == [ea.Status.INCONCLUSIVE] * 4 and result.notes[0].code == "tied"


@pytest.mark.parametrize("shown", [1, 2, 9])
def test_access_shows_any_number_of_classes(shown):
    seen = []

    class Watching(ea.Criterion):
        reads_classes, classes_needed = True, 5

        def margin(self, outputs, goal):
            seen.extend((outputs > -80).sum(1).tolist())
            return outputs[:, 0] - 1

    ea.attack(
        Linear(classes=40), IMAGES, None, ea.Linf(), 9, access=f"top{shown}", criterion=Watching()
    )
    assert set(seen) == {shown}


@pytest.mark.parametrize("method", SEARCHES, ids=str)
@pytest.mark.parametrize(
    "form",
    [
        lambda s: s.view(-1, 2, 1, 2),
        lambda s: {"features": s.double(), "size": 3},
        lambda s: s[:, -1:],
    ],
    ids=["4 axes", "dict", "one number"],
)
def test_a_users_criterion_reaches_the_optimum_on_any_tensor(method, form):
    network = Linear()
    most = float(reach(network, 4)[-1])
    run = partial(ea.attack, lambda x: form(network(x)), IMAGES[:6], None, method, 3000)
    assert run(criterion=Rises(0.9 * most)).success.all()
    beyond = run(criterion=Rises(1.001 * most))
    assert beyond.summary()["robust"] == 6 and beyond.table()["predicted"] == [None] * 6


def test_a_criterion_knows_each_images_place_and_label():
    class Odd(ea.Criterion):
        def margin(self, outputs, goal):
            assert outputs.ndim == 1 and torch.equal(goal.labels, goal.index + 100)
            return outputs - goal.clean - (goal.index % 2 * 50 + 0.1)

    network, labels = Linear(), torch.arange(24) + 100
    result = ea.attack(
        lambda x: network(x)[:, 0],
        IMAGES,
        labels,
        ea.Linf(),
        60,
        criterion=Odd(),
        limit=12,
        unit_size=5,
    )
    assert torch.equal(result.success, result.index % 2 == 0)


def test_a_margin_of_nan_is_never_robust():
    class Undefined(ea.Criterion):
        def margin(self, outputs, goal):
            moved = (outputs != goal.clean).any(1)
            return (outputs[:, 0] - 99).masked_fill(moved | (goal.index == 0), torch.nan)

    result = ea.attack(Linear(), IMAGES[:3], budget=30, criterion=Undefined())
    assert result.status == [ea.Status.ERROR] * 3


@pytest.mark.parametrize("width", [4, 20_000])
def test_it_resumes_and_keeps_no_huge_answers(tmp_path, width):
    network = Linear()
    model = lambda x: network(x).repeat(1, width // 4).view(len(x), 2, -1)  # noqa: E731
    run = partial(ea.attack, model, IMAGES[:6], None, ea.Linf(4 / 255), 200, criterion=Rises(0.5))

    def stop(progress):
        if progress.fraction > 0.1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=stop)
    assert bool(list(tmp_path.glob("checkpoint/*answers*"))) == (width == 4)
    assert same_results(run(out=tmp_path), run())
    with pytest.raises(ea.InputError, match="criterion was"):
        run(out=tmp_path, criterion=Rises(0.6))
    with pytest.raises(ea.InputError, match="judges by the top class"):
        ea.replay(tmp_path, network)


def test_target_is_short_for_its_criterion():
    run = partial(ea.attack, Linear(), IMAGES, None, ea.Linf(), 60)
    assert same_results(run(criterion=ea.TargetClass(2)), run(target=2))
    assert same_results(run(criterion=ea.WrongClass()), run())


class Yes(ea.Criterion):
    def margin(self, outputs, goal):
        return outputs[:, 0] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": Yes()}, "one real number for each"),
        ({"criterion": Yes}, "must be a Criterion"),
        ({"criterion": "top4"}, "has 4 classes"),
        ({"criterion": "top2", "target": 1}, "not both"),
        ({"criterion": "top2", "confidence": 0.9}, "another criterion"),
        ({"criterion": "label:4"}, "0 to 3"),
        ({"criterion": "label:1:1.5"}, "between 0 and 1"),
        ({"criterion": "label:1", "access": "top2"}, "whole outputs"),
        ({"criterion": "label:1", "labels": torch.ones(3, 4)}, "3 rows of labels"),
        ({"criterion": "label:1", "labels": torch.ones(24, 5)}, "5 labels per image"),
        ({"criterion": ea.LabelCrosses(threshold=[0.5, 0.5])}, "2 thresholds"),
    ],
)
def test_a_criterion_that_cannot_serve_says_why(options, message):
    with pytest.raises(ea.InputError, match=message):
        ea.attack(Linear(), IMAGES, **options)


def test_a_comparison_takes_a_criterion(tmp_path):
    threats = ea.Threats(pixels=2, linf="4/255", l2=0.3)
    found = ea.compare(Linear(), IMAGES[:6], None, threats, 80, criterion=Rises(0.3), out=tmp_path)
    assert [case["fooled"] for case in found.summary()["worst_case"]] == [6, 6, 6]
    assert {t.skipped.code for t in found.trials if t.entry.labels_only} == {"unsupported"}
    assert found.table()["sees"].count("scores") == 4
    page = (tmp_path / "report.html").read_text()
    assert "Rises(by=0.3)" in page and "run its Python program again" in page
