import json
from pathlib import Path

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images

IMAGES = random_images(24)
LINF = ea.Threats("linf", linf=["2/255", "8/255"])


def test_each_threat_runs_with_gradients_scores_labels_and_at_random():
    model = Linear()
    summary = ea.compare(model, IMAGES, budget=60).summary()
    methods = [(t["method"], t["sees"]) for t in summary["trials"] if t["threat"] == "1 pixel"]
    assert methods == [
        ("SparsePGD", "gradients"), ("Pixel", "scores"), ("Pixel (DE)", "scores"),
        ("Pixel", "labels"), ("Random search", "labels"), ("Pixel, last search", "scores"),
    ]  # fmt: skip
    assert not any(trial["skipped"] for trial in summary["trials"])
    assert len(summary["worst_case"]) == 6 and summary["findings"] == []
    assert sum(t["queries"] for t in summary["trials"]) == model.received


def test_the_worst_case_is_taken_image_by_image():
    comparison = ea.compare(
        Linear(), IMAGES, None, [ea.Pixel(1, "de", 4), ea.Pixel(1, "de", 6)], 30
    )
    first, second = (trial.result.success for trial in comparison.trials)
    (case,) = comparison.summary()["worst_case"]
    assert case["fooled"] == (first | second).sum() > max(first.sum(), second.sum())
    assert case["robust"] + case["inconclusive"] == 24 - case["fooled"] > case["inconclusive"]


def test_a_model_that_rounds_its_input_is_found_to_mask_its_gradients(tmp_path):
    network = Linear()
    models = {"plain": network, "rounding": lambda x: network((x * 255).round() / 255)}
    comparison = ea.compare(models, IMAGES, None, LINF, 60, out=tmp_path)
    assert all(finding.startswith("rounding: ") for finding in comparison.findings)
    assert "black-box beats white-box" in comparison.findings[0]
    page = (tmp_path / "report.html").read_text()
    assert page.index("masked gradients") < page.index('class="verdict"')


def test_misleading_gradients_are_found_too():
    network = Linear()

    def reversed_gradients(x):
        return network(2 * x.detach() - x)

    assert "masked gradients" in ea.compare(reversed_gradients, IMAGES, None, LINF, 60).findings[0]


def test_an_ordinary_network_raises_no_alarm():
    threats = ea.Threats(pixels=3, linf="4/255", l2=0.5)
    assert ea.compare("demo:cifar10", "demo:cifar10", None, threats, 60, limit=12).findings == []


def test_varying_answers_are_a_finding():
    network = Linear()
    noisy = ea.compare(
        lambda x: network(x) + 0.01 * torch.randn(len(x), 4), IMAGES, None, [ea.Linf()], 200
    )
    assert "vary" in noisy.findings[0]


def test_methods_that_a_model_cannot_support_are_skipped():
    network = Linear()
    trials = ea.compare(lambda x: network(x).detach(), IMAGES, None, LINF, 9).trials
    assert [trial.entry.title for trial in trials if trial.skipped] == ["FGSM", "PGD", "APGD"] * 2


def test_max_queries_caps_the_whole_comparison():
    model = Linear()
    summary = ea.compare(model, IMAGES, None, LINF, 60, max_queries=900).summary()
    assert model.received <= 900 and summary["errors"] and "max_queries" in summary["findings"][-1]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ((), 0),
        (("--fail-under", "linf=99%"), 3),
        (("--fail-under", 30), 2),
        (("--fail-under", "l2=0.1"), 2),
        (("--max-queries", 50), 1),
    ],
)
def test_the_gate(command, options, code):
    Path("plan.toml").write_text(
        'threats = ["linf"]\nlinf = [0.01, "40/255"]\nbudget = 12\nlast-budget = 0\nfail-under = 0'
    )
    arguments = ("demo:mnist", "demo:mnist", "demo:mnist", "--limit", 6, "--config", "plan.toml")
    returned, printed, _ = command("compare", *arguments, "--json", *options)
    assert returned == code
    if code in (0, 3):
        assert len(json.loads(printed)["worst_case"]) == 4


def test_an_attack_has_the_gate_too(command):
    arguments = ("fgsm", "demo:mnist", "demo:mnist", "--limit", 9, "--fail-under", 0.8, "--eps")
    assert [command(*arguments, eps)[0] for eps in (0.01, 0.3)] == [0, 3]
