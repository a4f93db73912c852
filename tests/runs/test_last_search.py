"""The survivors of a comparison's methods get one longer search."""

from functools import partial

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images

IMAGES = random_images(30) // 2 + 64


def without_gradients(network):
    return lambda x: network(x).detach()


def compare(model, last_budget=None, images=IMAGES, **options):
    threats = ea.Threats("linf", linf=["3/255", "2/255"], last_budget=last_budget)
    return ea.compare(model, images, None, threats, 20, **options)


def test_it_attacks_only_the_survivors_and_lowers_the_robust_accuracy(tmp_path):
    network = Linear(classes=2)
    comparison = compare(without_gradients(network), 1000, out=tmp_path)
    summary = comparison.summary()
    assert (summary["budget"], summary["last_budget"]) == (20, 1000)
    assert summary["total_queries"] == network.received
    lead = (network.weight[1] - network.weight[0]).detach()
    levels = ((IMAGES.flatten(1) - 128.0) @ lead).abs() / lead.norm(1)
    large, small = summary["worst_case"]
    assert (levels < 2.7).sum() <= large["fooled"] <= (levels < 3).sum()
    assert small["fooled_last"] > 0 and large["robust"] == 30 - large["fooled"]
    *earlier, last = (trial.result for trial in comparison.trials if trial.result)
    beaten = {int(index) for result in earlier for index in result.index[result.success]}
    assert set(last.index.tolist()) == set(range(30)) - beaten
    assert "of 1,000 queries each" in (tmp_path / "report.html").read_text()
    assert ea.load_result(tmp_path).summary() == summary


def test_it_has_five_times_the_budget_unless_it_is_left_out():
    assert compare(Linear()).summary()["last_budget"] == 100
    assert not any(trial.entry.last for trial in compare(Linear(), 0).trials)


def test_survivors_of_one_class_are_no_fault_of_the_model():
    network = Linear(classes=2)

    def model(x):
        scores = network(x)
        return scores + 99 * (x.mean((1, 2, 3)) > 0.8)[:, None] * torch.tensor([1, 0])

    images = torch.cat([IMAGES[:2] * 0 + 128, IMAGES[:9] // 9 + 220])
    last = compare(model, images=images).trials[-1]
    assert last.entry.last and len(last.result) >= 9 and last.result.fault is None


def test_it_keeps_each_images_target_and_mask():
    mask = random_images(30, (8, 8)) > 60
    first, *_, last = compare(without_gradients(Linear()), 300, target="random", mask=mask).trials[
        3:
    ]
    result = last.result
    assert torch.equal(result.targets, first.result.targets[result.index])
    changed = (result.adversarial != IMAGES[result.index]).any(1)
    assert changed.any() and not (changed & ~mask[result.index]).any()


def test_no_image_is_robust_if_it_missed_its_turn():
    enough = compare(Linear(), 0).summary()["total_queries"]
    summary = compare(Linear(), max_queries=enough + 40).summary()
    assert summary["errors"] and not any(case["robust"] for case in summary["worst_case"])


def test_an_interrupted_last_search_goes_on(tmp_path):
    def interrupt(progress):
        if "last search" in progress.status and progress.fraction > 0.95:
            raise KeyboardInterrupt

    run = partial(compare, Linear(), 200, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(progress=interrupt)
    with pytest.raises(ea.InputError, match="last_budget was 200 and is now 150"):
        compare(Linear(), 150, out=tmp_path)
    assert run().summary()["worst_case"] == compare(Linear(), 200).summary()["worst_case"]
