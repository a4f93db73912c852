"""Raised limits go on from where a run stopped, and pay for no answer twice."""

import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

import evo_attack as ea
from evo_attack.oracle.statistics import UNUSED
from evo_attack.storage import top_up
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.probes import CAUSE
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results

IMAGES = random_images(24) // 2 + 64
NOISE = ea.Linf(3 / 255)


class Paid(Linear):
    """Keeps every image that it has been sent."""

    def __init__(self, classes=4, form=lambda scores: scores):
        super().__init__(classes=classes)
        self.seen, self.form = Counter(), form

    def forward(self, x):
        self.seen.update(
            (image * 255).round().byte().numpy().tobytes() for image in x.detach().cpu()
        )
        return self.form(super().forward(x))


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    monkeypatch.setattr("evo_attack.api.folders.write_report", lambda run: None)


def sent_again(first, second):
    return sum(count for image, count in second.seen.items() if image in first.seen)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (NOISE, {}),
        (ea.L2(0.15), {"unit_size": 10}),
        (ea.Pixel(1), {}),
        (ea.Pixel(1, "de", 10), {}),
        (ea.Patch(1), {"target": 1}),
        (NOISE, {"access": "label"}),
        (ea.L2(3, shrink=True), {}),
        (NOISE, {"surrogate": Linear(seed=1)}),
    ],
    ids=str,
)
def test_a_larger_budget_ends_as_if_it_had_been_given_at_once(tmp_path, method, options):
    classes = 40 if method in (NOISE, ea.Pixel(1)) else 4  # wide answers are kept condensed
    first, second, whole = (Paid(classes) for _ in range(3))
    run = partial(ea.attack, images=IMAGES, method=method, **options)
    small = run(first, budget=40, out=tmp_path)
    large, at_once = run(second, budget=120, out=tmp_path), run(whole, budget=120)
    assert (
        large.success[small.success].all()
        and (large.distance <= small.distance)[small.success].all()
    )
    assert large.success[at_once.success].all() and large.queries.max() <= 120
    assert large.summary()["total_queries"] == first.received + second.received
    assert first.received + second.received <= 1.06 * whole.received + 25
    repeats = whole.received - len(whole.seen)  # confirmations, and what a search tries twice
    assert sent_again(first, second) <= large.overhead[CAUSE] + repeats
    loaded = ea.load_result(tmp_path)
    assert same_results(loaded, large) and loaded.summary() == large.summary()
    assert torch.equal(whole.predict(large.adversarial), large.predicted)


@pytest.mark.parametrize("kind", ["labels", "no labels", "dataset", "first"])
def test_more_images_leave_the_earlier_ones_as_they_were(tmp_path, kind, monkeypatch):
    monkeypatch.setattr("evo_attack.data.datasets.LEAST_POOL", 1)
    monkeypatch.setattr("evo_attack.data.datasets.POOL_PER_IMAGE", 2)
    labels, first, second = Linear().predict(IMAGES), Paid(), Paid()
    images = list(zip(IMAGES, labels, strict=True)) if kind == "dataset" else IMAGES
    option, mask = "first" if kind == "first" else "limit", random_images(24, (8, 8)) > 30
    run = partial(
        ea.attack, images=images, labels=labels if kind == "labels" else None, method=NOISE,
        unit_size=4, mask=mask, out=tmp_path,
    )  # fmt: skip
    small, unread = run(first, budget=40, **{option: 7}), ea.load_result(tmp_path)
    found, large = small.adversarial, run(second, budget=40, **{option: 16})
    with pytest.raises(ea.InputError, match="topped up since"):
        _ = unread.adversarial
    assert large.index.tolist() == sorted(set(large.index.tolist())) and len(large) == 16
    kept = torch.isin(large.index, small.index)
    assert torch.equal(large.adversarial[kept], found)
    assert second.received == large.queries[~kept].sum() + large.overhead[CAUSE]
    assert not ((large.adversarial != IMAGES[large.index]).any(1) & ~mask[large.index]).any()
    assert "read back" in run(Paid(), budget=40, **{option: 16}).notes[-1]
    both = run(Paid(), budget=90, **{option: 30})
    assert both.index.tolist() == list(range(24)) and both.success[large.index[large.success]].all()
    assert torch.equal(both.adversarial[~both.success], IMAGES[~both.success])
    assert same_results(ea.load_result(tmp_path), both)
    assert [int(row["index"]) for row in RunFolder(tmp_path).rows()] == list(range(24))


@pytest.mark.parametrize("method", [NOISE, ea.L2(3, shrink=True)], ids=str)
def test_a_higher_cap_goes_on_and_is_kept(tmp_path, method):
    model = Paid()
    run = partial(ea.attack, images=IMAGES, method=method, budget=60, unit_size=8)
    for cap in (150, 400, 430):
        result = run(model, max_queries=cap, out=tmp_path)
        assert cap - 30 < result.summary()["total_queries"] == model.received <= cap
        assert result.summary()["errors"]
    with pytest.raises(ea.InputError, match="raise max_queries"):
        run(model, budget=70, max_queries=300, out=tmp_path)
    result, at_once = run(model, out=tmp_path), run(Linear())
    assert result.status == at_once.status and result.overhead.get(UNUSED, 0) < 60
    assert result.summary()["total_queries"] == model.received


def test_gradient_attacks_go_on_with_the_survivors_alone(tmp_path):
    model = Paid()
    small = ea.attack(model, IMAGES, ea.PGD(3 / 255), budget=4, out=tmp_path)
    large = ea.attack(model, IMAGES, ea.PGD(3 / 255), budget=100, out=tmp_path)
    assert 0 < small.success.sum() < large.success.sum()
    assert torch.equal(large.queries[small.success], small.queries[small.success])
    again = ea.attack(model, IMAGES, ea.PGD(3 / 255), budget=200, out=tmp_path)
    assert same_results(again, large) and again.summary()["total_queries"] == model.received


def test_no_success_is_lost_with_the_answers(tmp_path):
    model = Paid()
    small = ea.attack(model, IMAGES, NOISE, budget=60, out=tmp_path)
    for path in tmp_path.glob("checkpoint/*answers*"):
        path.unlink()
    large = ea.attack(model, IMAGES, NOISE, budget=61, out=tmp_path)
    assert torch.equal(large.adversarial[small.success], small.adversarial[small.success])
    assert large.summary()["total_queries"] == model.received


@pytest.mark.parametrize("moment", ["reopening", "searching"])
def test_an_interrupted_top_up_goes_on(tmp_path, monkeypatch, moment):
    def stop(*arguments):
        if moment == "reopening" or arguments[0].fraction > 0.5:
            raise KeyboardInterrupt

    model = Paid()
    run = partial(ea.attack, images=IMAGES, method=NOISE, unit_size=8)
    run(model, budget=30, out=tmp_path)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        if moment == "reopening":
            patched.setattr(top_up, "write_count", stop)
        run(model, budget=90, out=tmp_path, progress=stop)
    result = run(model, budget=120, out=tmp_path)
    assert result.status == run(Linear(), budget=120).status
    assert result.summary()["total_queries"] == model.received
    assert not list(tmp_path.glob("checkpoint/earlier*"))


def test_a_refused_top_up_leaves_the_run_as_it_was(tmp_path):
    network = Linear()
    model = ea.load_model(lambda x: network(x).detach())
    methods = ea.Threats("linf", linf="3/255")
    ea.attack(model, IMAGES, NOISE, budget=30, limit=9, out=tmp_path / "a")
    ea.compare(model, IMAGES, None, methods, 30, limit=9, out=tmp_path / "b")
    before = [ea.load_result(tmp_path / name).summary() for name in "ab"]
    for change, message in [({"budget": 20}, "budget was 30"), ({"limit": 5}, "count was 9")]:
        with pytest.raises(ea.InputError, match=message):
            ea.attack(
                model, IMAGES, NOISE, **{"budget": 40, "limit": 9} | change, out=tmp_path / "a"
            )
    with pytest.raises(ea.InputError, match="pixels checksum"):
        ea.attack(model, IMAGES + 1, NOISE, budget=30, limit=12, out=tmp_path / "a")
    network = Linear(seed=1)
    with pytest.raises(ea.InputError, match="model has changed"):
        ea.attack(model, IMAGES, NOISE, budget=60, limit=9, out=tmp_path / "a")
    with pytest.raises(ea.InputError, match="model has changed"):
        ea.compare(model, IMAGES, None, methods, 60, limit=9, out=tmp_path / "b")
    assert [ea.load_result(tmp_path / name).summary() for name in "ab"] == before


def test_a_later_model_that_changed_leaves_a_comparison_finished(tmp_path):
    first, later = Linear(), Linear(seed=1)
    models = [lambda x: first(x).detach(), lambda x: later(x).detach()]

    def run(budget):
        return ea.compare(models, IMAGES[:6], None, [NOISE], budget, out=tmp_path).summary()

    before, same, later = run(20), later, Linear(seed=2)
    with pytest.raises(ea.InputError, match="model has changed"):
        run(40)
    assert ea.load_result(tmp_path).summary() == before
    other, later = later, same
    assert run(40)["total_queries"] == first.received + same.received + other.received


def test_a_comparison_is_topped_up_with_its_last_searches(tmp_path):
    def run(model, budget, limit, **options):
        threats = ea.Threats("linf", linf=["2/255", "3/255"])
        labels = Linear().predict(IMAGES)
        return ea.compare(model, IMAGES, labels, threats, budget, limit=limit, **options)

    model, whole = (Paid(form=torch.Tensor.detach) for _ in range(2))
    cut = run(model, 15, 12, max_queries=500, out=tmp_path).summary()
    small = run(model, 15, 12, out=tmp_path).summary()
    large, at_once = run(model, 60, 20, out=tmp_path).summary(), run(whole, 60, 20).summary()
    assert cut["errors"] and not small["errors"] and not large["errors"]
    assert large["total_queries"] == model.received < 1.25 * whole.received
    for topped, case in zip(large["worst_case"], at_once["worst_case"], strict=True):
        assert topped["images"] == 20 and abs(topped["robust"] - case["robust"]) <= 1
    assert ea.load_result(tmp_path).summary() == large


@pytest.mark.parametrize("encoding", [ea.Shapes(), ea.CPPN()], ids=str)
def test_a_fooling_run_goes_on_from_its_images(tmp_path, encoding):
    model = Paid()
    small = ea.fool(model, SHAPE, encoding, 60, out=tmp_path)
    large = ea.fool(model, SHAPE, encoding, 400, out=tmp_path)
    assert (
        large.confidence >= small.confidence
    ).all() and large.confidence.sum() > small.confidence.sum()
    assert large.history[: len(small.history)] == small.history[:]
    assert 350 < large.queries <= 400 and large.queries + large.overhead[CAUSE] == model.received
    assert torch.equal(ea.load_result(tmp_path).images, large.images)


def test_a_run_of_format_1_can_be_topped_up(tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "format-1/attack", tmp_path / "run")
    old = ea.load_result(folder).adversarial
    new = ea.attack(Linear(), random_images(3), ea.Pixel(3), budget=90, device="cpu", out=folder)
    assert torch.equal(new.adversarial, old) and new.settings["budget"] == 90
