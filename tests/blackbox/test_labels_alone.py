"""The searches by labels alone, and the least distances, against known answers."""

import json
import pickle

import numpy as np
import pytest
import torch

import evo_attack as ea
from evo_attack.data.arrays import ArraySource
from evo_attack.data.image_format import ImageFormat
from evo_attack.results.attack import Detail
from evo_attack.tasks.starts import CAUSE, Candidates
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results
from tests.optima import best_pixel_margins

IMAGES = random_images(24) // 2 + 64


def labels_of(network):
    return ea.load_model(lambda x: network(x).argmax(1), class_names=len(network.weight))


def least_levels(network, dual):
    lead = (network.weight[1] - network.weight[0]).detach()
    return ((IMAGES.flatten(1) - 128.0) @ lead).abs() / lead.norm(dual)


@pytest.mark.parametrize(("access", "slack"), [("label", 1.35), ("scores", 1.2)])
@pytest.mark.parametrize("target", [None, "random"])
def test_l2_nears_the_least_distance(access, slack, target):
    network = Linear(classes=2)
    result = ea.attack(network, IMAGES, None, ea.L2(9, shrink=True), target=target, access=access)
    least = least_levels(network, 2) / 255
    assert (result.distance > least).all() and (result.distance / least).median() < slack


@pytest.mark.parametrize(("access", "slack"), [("label", 2), ("scores", 1)])
@pytest.mark.parametrize("target", [None, "random"])
def test_linf_nears_the_least_distance(access, slack, target):
    network = Linear(classes=2)
    method = ea.Linf(0.9, shrink=True)
    result = ea.attack(network, IMAGES, None, method, target=target, access=access)
    excess = result.distance - least_levels(network, 1).floor() - 1
    assert result.success.all() and excess.min() >= 0 and excess.quantile(0.8) <= slack


@pytest.mark.parametrize("target", [None, "random"])
def test_pixels_near_the_fewest(target):
    network, images = Linear(classes=2), random_images(24)
    fewest = 31 - sum(best_pixel_margins(network, images, k).amax(1) > 0 for k in range(1, 31))
    method = ea.Pixel(30, shrink=True)
    result = ea.attack(labels_of(network), images, None, method, 600, target=target)
    assert result.success.all() and (result.distance - fewest).quantile(0.8) <= 1


@pytest.mark.parametrize("access", ["label", "scores"])
def test_a_patch_is_placed_painted_and_shrunk(access):
    pattern = 2.0 * (random_images(1, (1, 4, 4)) > 127) - 1

    def model(x):
        match = ((x[:, :, 9:13, 4:8] - 0.5) * pattern).sum((1, 2, 3))
        return torch.stack([x.new_full((len(x),), 3.7), match], 1)

    images = torch.full((8, 1, 16, 16), 128, dtype=torch.uint8)
    result = ea.attack(model, images, None, ea.Patch(8, shrink=True), 600, access=access)
    # It takes eight of the sixteen values.
    assert result.success.all() and result.distance.min() >= 3 and result.distance.median() <= 4
    assert ea.attack(model, images, None, ea.Patch(3, "random"), 600).success.sum() <= 2


@pytest.mark.parametrize("method", [ea.L2(0.5), ea.Linf(12 / 255), ea.Pixel(9)], ids=str)
@pytest.mark.parametrize("hidden", ["rounded", "top2"])
def test_labels_take_over_where_the_scores_say_nothing(method, hidden):
    network = Linear(classes=6)
    targets = network(IMAGES / 255).argsort(1, descending=True)[:, 3]
    run = {"images": IMAGES, "method": method, "budget": 500, "target": targets}
    run["starts"] = (128 + 100 * network.weight.detach().sign()).byte().view(-1, *SHAPE)
    by_labels = ea.attack(network, access="label", **run).success.sum()
    network.calls.clear()
    if hidden == "top2":
        result = ea.attack(network, access="top2", **run)
    else:
        result = ea.attack(lambda x: (99 * network(x)).softmax(1).round(decimals=2), **run)
    assert result.success.sum() >= 0.75 * by_labels > 5
    assert result.summary()["total_queries"] == network.received


def test_each_search_takes_its_own_start():
    network = Linear()
    targets = (network.predict(IMAGES) + 1) % 4
    found = ea.attack(network, IMAGES, None, ea.APGD(3, "l2", shrink=True), 200, target=targets)
    result = ea.attack(
        labels_of(network), IMAGES, None, ea.L2(3, shrink=True), 3,
        target=targets, starts=found.adversarial,
    )  # fmt: skip
    assert result.overhead == {CAUSE: 24} and result.success.all()
    assert torch.allclose(result.distance, found.distance, rtol=1e-4)


def test_starts_are_sought_in_other_units_and_only_when_needed(tmp_path):
    network = Linear()
    labels = network.predict(IMAGES)
    run = {"target": int(labels[-1]), "unit_size": 1, "budget": 40}
    method = ea.L2(9, shrink=True)
    result = ea.attack(labels_of(network), IMAGES, labels, method, out=tmp_path, **run)
    assert torch.equal(result.success, labels != labels[-1]) and result.overhead[CAUSE] > 0
    assert ea.attack(network, IMAGES, labels, method, **run).overhead == {}
    with pytest.raises(ea.InputError, match="starts was None"):
        ea.attack(labels_of(network), IMAGES, labels, method, out=tmp_path, starts=IMAGES, **run)


def test_candidates_travel_to_a_worker_as_pixels():
    source = ArraySource(IMAGES, ImageFormat(SHAPE), None)
    sent = pickle.loads(pickle.dumps(Candidates(source, range(3, 23))))
    assert torch.equal(torch.cat([*sent.batches()]), IMAGES[3:23])


def test_without_a_start_it_says_so_before_spending_the_budget():
    network = Linear()
    images = IMAGES[network.predict(IMAGES) != 2]
    with pytest.raises(ea.Unsupported, match="--starts"):
        ea.attack(labels_of(network), images, None, ea.L2(), target=2)
    assert network.received == len(images)
    with pytest.warns(ea.EvoAttackWarning, match="--starts"):
        ea.attack(labels_of(network), images, None, ea.Pixel(3), 20, target=2)
    with pytest.raises(ea.InputError, match="starts are 3x9x9"):
        ea.attack(network, images, None, ea.L2(), target=2, starts=random_images(2, (3, 9, 9)))


def test_a_search_that_is_still_closing_in_calls_nothing_robust():
    network = Linear(classes=2)
    least = least_levels(network, 2) / 255
    early, late = (ea.attack(labels_of(network), IMAGES, None, ea.L2(0.15), b) for b in (120, 2000))
    assert Detail.CLOSING_IN in early.detail
    for result in (early, late):
        assert not result.has_status(ea.Status.BUDGET_SPENT)[least < 0.12].any()
    assert late.has_status(ea.Status.BUDGET_SPENT)[least > 0.2].all() and (least > 0.2).any()


@pytest.mark.parametrize("budget", [60, 120])
def test_a_short_search_that_stalls_by_chance_calls_nothing_robust(budget):
    network = Linear(classes=2)
    weak = IMAGES[least_levels(network, 2) / 255 < 0.12].repeat(20, 1, 1, 1)
    result = ea.attack(labels_of(network), weak, None, ea.L2(0.15), budget, unit_size=110)
    assert not result.success.all() and result.summary()["robust"] == 0


def test_distance_within_is_what_the_model_was_sent(tmp_path):
    network, sent = Linear(), []
    network.register_forward_pre_hook(lambda _, x: sent.extend((x[0] * 255).round().byte()))
    method = ea.L2(9, shrink=True)
    result = ea.attack(network, IMAGES[:1], None, method, 200, access="label", out=tmp_path)
    images = torch.stack(sent)
    fooled = Linear().predict(images) != result.labels
    least = method.threat.distance(IMAGES[:1], images).where(fooled, torch.inf).cummin(0).values
    for loaded in (result, ea.load_result(tmp_path)):
        # One more query confirms it.
        found = torch.cat([loaded.distance_within(q + 1) for q in range(1, 200)])
        assert torch.allclose(found, least[:199].float())
    assert result.first_success == fooled.nonzero()[0, 0] + 2
    assert result.summary()["median_distance"] == result.distance.item()
    assert same_results(
        ea.attack(network, IMAGES[:1], None, method, 200, access="label", out=tmp_path), result
    )


def test_without_shrinking_the_distance_is_that_of_the_one_success():
    result = ea.attack(Linear(), IMAGES, None, ea.Linf(4 / 255), 100)
    within = result.distance_within(40)
    assert torch.equal(within.isfinite(), result.success & (result.first_success <= 40))
    assert (within[within.isfinite()] == 4).all()


def test_the_command(command, tmp_path):
    images, _ = ea.load_images("demo:mnist", first=30)
    np.savez("starts.npz", images=images[:, 0].numpy())
    options = ("--eps", 20, "--shrink", "--access", "label", "--target", 3, "--budget", 60)
    arguments = ("l2", "demo:mnist", "demo:mnist", "--first", 5, *options, "--starts", "starts.npz")
    code, printed, _ = command(*arguments, "--out", "run")
    summary = json.loads(command(*arguments, "--out", "run", "--json")[1])
    assert code == 0 and f"median {summary['median_distance']:.3g}" in printed
    page = ea.write_report("run").read_text()
    for words in ("Distance against queries", "Robust accuracy against the bound", "--starts="):
        assert words in page


@pytest.mark.parametrize("budget", range(32, 37))
def test_a_blind_search_that_is_handed_over_too_late_calls_nothing_robust(budget):
    network = Linear(classes=2)
    model = lambda x: network(x).softmax(1).round(decimals=2)  # noqa: E731
    result = ea.attack(model, IMAGES, None, ea.L2(0.1), budget)
    assert result.summary()["robust"] == 0 < result.summary()["inconclusive"]
