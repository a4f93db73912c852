"""A weak model is never called robust."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import evo_attack as ea
from evo_attack.criteria import Goal, WrongClass
from evo_attack.oracle.answers import OutputKind
from evo_attack.results.attack import Detail
from evo_attack.results.comparison import CUT_OFF, worst_cases
from evo_attack.testing.toys import SHAPE, Linear, random_images

IMAGES = random_images(12) // 2 + 64
ROBUST, INCONCLUSIVE = ea.Status.BUDGET_SPENT, ea.Status.INCONCLUSIVE
NETS = """
import torch
import evo_attack as ea

net = ea.load_model("demo:mnist").network
def dark(x): return net(x / 255)
def constant(x): return torch.eye(10)[1].expand(len(x), 10)
def rounded(x): return net(x).softmax(1).round(decimals=2)
def label(x): return net(x).argmax(1)
def noisy(x): return net(x) + 0.1 * torch.randn(len(x), 10)
"""


@pytest.fixture
def run(command):
    """A command on ten digits: its exit code, and its summary."""
    Path("nets.py").write_text(NETS)

    def on_digits(verb, model, *options):
        code, printed, _ = command(verb, model, "demo:mnist", "--limit", 10, *options, "--json")
        return code, json.loads(printed)

    return on_digits


@pytest.mark.parametrize(
    "arguments",
    [
        ("pgd", "demo:mnist", "--eps", 0.9, "--budget", 2),
        ("pgd", "demo:mnist", "--eps", 0.01, "--budget", 20),
        ("fgsm", "demo:mnist", "--eps", 0.9, "--budget", 3),
        ("lbfgs", "demo:mnist", "--budget", 20),
        ("lbfgs", "nets.py:noisy"),
        ("linf", "nets.py:noisy", "--eps", 0.9, "--budget", 30),
        ("linf", "demo:mnist", "--eps", 0.1, "--search", "random", "--budget", 50),
        ("l2", "nets.py:rounded", "--eps", 2, "--budget", 100),
        ("l2", "demo:mnist", "--eps", 4, "--budget", 7),
        ("pixel", "demo:mnist", "--search", "de", "--budget", 100),
        ("pixel", "nets.py:label", "--class-names", 10, "--budget", 20),
        ("patch", "demo:mnist", "--size", 2, "--access", "label", "--budget", 50),
    ],
    ids=lambda arguments: " ".join(map(str, arguments)),
)
def test_a_search_without_evidence_has_its_own_exit_code(run, arguments):
    code, summary = run(*arguments, "--fail-under", 0.1)
    assert (code, summary["robust"], summary["gate"]["outcome"]) == (4, 0, "inconclusive")
    assert summary["inconclusive"] == summary["attacked"] - summary["fooled"] > 0
    assert any("inconclusive" in note for note in summary["notes"])


@pytest.mark.parametrize("verb", ["fgsm", "pgd", "linf", "l2", "lbfgs", "pixel", "sparse-pgd"])
def test_a_model_that_is_robust_passes(run, verb):
    bound = () if "pixel" in verb or "sparse" in verb else ("--eps", 0.1 if "l2" in verb else 0.02)
    code, summary = run(verb, "demo:mnist", *bound, "--budget", 350, "--fail-under", 0.9)
    assert (code, summary["inconclusive"]) == (0, 0)


def test_the_gate_fails_outright_if_the_doubtful_images_could_not_save_it(run):
    options = ("--eps", 0.9, "--search", "random", "--budget", 9)
    assert run("linf", "demo:mnist", *options, "--fail-under", 0.9)[0] == 3
    assert run("linf", "demo:mnist", *options)[0] == 0


def test_a_threat_that_only_random_search_attacked():
    summary = ea.compare(Linear(), IMAGES, None, [ea.L2(0.1, "random")], 40).summary()
    (case,) = summary["worst_case"]
    assert (case["robust"], case["inconclusive"]) == (0, 12 - case["fooled"])
    assert "the search was random" in summary["findings"][0]


@pytest.mark.parametrize(
    ("model", "labels"), [("nets.py:dark", ()), ("nets.py:constant", ("--labels", "predicted"))]
)
def test_one_class_for_every_image_is_a_fault(run, command, model, labels):
    code, summary = run("linf", model, *labels, "--budget", 40, "--unit-size", 4, "--out", "run")
    assert (code, summary["robust"]) == (1, 0) and "10 images one class" in summary["fault"]
    assert "budget spent" not in Path("run/results.csv").read_text()
    assert run("linf", model, *labels, "--budget", 40, "--unit-size", 4, "--out", "run")[0] == 1
    assert run("compare", model, *labels, "--threats", "linf", "--budget", 20)[0] == 1
    code, printed, _ = command("check", model, "demo:mnist", *labels)
    assert code == 1 and "one class" in printed


def test_images_that_are_labelled_as_one_class_are_no_fault():
    images, labels = ea.load_images("demo:mnist")
    result = ea.attack("demo:mnist", images[labels == 1], labels[labels == 1], ea.FGSM(1 / 255))
    assert result.fault is None and result.summary()["robust_accuracy"] == 1
    assert result.summary()["classes_covered"] == ["1"]


def test_an_option_overrides_a_configs_gate(run):
    Path("c.toml").write_text('threats = ["linf"]\nlinf = [0.12]\nfail_under = { linf = 0.01 }')
    options = ("--config", "c.toml", "--budget", 50)
    assert run("compare", "demo:mnist", *options)[0] == 0
    code, summary = run("compare", "demo:mnist", *options, "--fail-under", 0.95)
    assert (code, summary["gate"]["fail_under"]) == (3, {"linf": 0.95})


def test_a_slightly_noisy_model_can_be_shown_robust_and_a_drowned_one_cannot():
    network = Linear()
    slight, drowned = (
        ea.attack(
            lambda x, s=size: 20 * torch.eye(4)[0] + network(x) + s * torch.randn(len(x), 4),
            IMAGES[:4], None, ea.Linf(), 300, device="cpu",
        )
        for size in (0.002, 1)
    )  # fmt: skip
    assert (slight.status, drowned.status) == ([ROBUST] * 4, [INCONCLUSIVE] * 4)
    assert all(any("vary" in note for note in result.notes) for result in (slight, drowned))


def test_gradients_that_lead_away_prove_nothing():
    network = Linear(classes=2)
    result = ea.attack(lambda x: network(2 * x.detach() - x), IMAGES, None, ea.FGSM())
    assert result.detail == [Detail.NO_HEADWAY] * 12


def test_a_target_that_the_answers_hide_leaves_the_search_blind():
    network = Linear(classes=8)
    model = lambda x: network(x) - 9 * torch.eye(8)[7]  # noqa: E731
    hidden, shown = (
        ea.attack(model, IMAGES, None, ea.Linf(), 40, target=7, access=access)
        for access in ("top5", "scores")
    )
    assert (hidden.detail, shown.status) == ([Detail.NO_START] * 12, [ROBUST] * 12)


def test_a_patch_trained_without_gradients_proves_nothing():
    network = Linear()
    model = lambda x: network((x * 255).round() / 255)  # noqa: E731
    assert ea.attack(model, IMAGES, None, ea.UniversalPatch(0.05, 5)).summary()["robust"] == 0


def test_an_image_of_the_target_class_is_not_robust_for_free():
    network = Linear()
    labels = network.predict(IMAGES)
    summary = ea.attack(network, IMAGES, labels, ea.PGD(0.3), target=int(labels[0])).summary()
    assert summary["judged"] == summary["fooled"] == (labels != labels[0]).sum()
    assert summary["robust_accuracy"] == 0


def test_a_success_under_a_smaller_bound_counts_under_a_larger_one():
    methods = [ea.PGD(8 / 255), ea.PGD(9 / 255, steps=1, step_size=1e-3)]
    small, large = ea.compare(Linear(), IMAGES, None, methods).summary()["worst_case"]
    assert large["fooled"] >= small["fooled"] > large["fooled_with_gradients"]


def test_no_image_is_robust_to_a_threat_whose_methods_did_not_all_run():
    (ran,) = ea.compare(Linear(), IMAGES, None, [ea.FGSM(1 / 255)]).trials
    missed = replace(ran, result=None, skipped=CUT_OFF)
    whole, cut = (worst_cases(trials)[0].summary() for trials in ([ran], [ran, missed]))
    assert cut["robust"] == 0 < cut["inconclusive"] == whole["robust"]


def test_a_model_that_turns_random_late_in_a_search_is_noticed():
    network, lead = Linear(), 50 * torch.eye(4)[0]

    def wary(x):
        return lead + network(x) + (network.received > 60) * torch.randn(len(x), 4)

    result = ea.attack(wary, random_images(1), None, ea.Linf(), 100, device="cpu")
    assert "answers_vary" in result.summary()["note_codes"]


@pytest.mark.parametrize("chance", [0.05, 0.3, 0.6])
def test_a_coin_is_never_fooled(chance):
    coin = ea.load_model(lambda x: (torch.rand(len(x)) < chance).long(), class_names=2)
    for seed in range(10):
        result = ea.attack(coin, torch.zeros(1, 1, 8, 8), [0], ea.Pixel(), 100, seed)
        assert result.status[0] not in (ea.Status.FOOLED, ROBUST)
        assert not ea.fool(coin, (1, 8, 8), None, 200, seed, classes=[1]).success.any()


@pytest.mark.parametrize("method", [ea.FGSM(0.1), ea.PGD(), ea.Linf()], ids=str)
def test_successes_hold_alone_though_answers_depend_on_the_batch(method):
    network = Linear()

    def model(x):
        return network(x) + (len(x) > 1) * torch.tensor([0.0, 0.5, 0, 0])

    result = ea.attack(model, IMAGES, network.predict(IMAGES), method, 200)
    assert result.success.any() and any("vary" in note for note in result.notes)
    assert torch.equal(network.predict(result.adversarial) != result.labels, result.success)
    assert not ea.check(model, IMAGES).repeats


@pytest.mark.parametrize("target", [None, "random"])
@pytest.mark.parametrize(
    "method",
    [ea.FGSM(6 / 255), ea.PGD(6 / 255), ea.SparsePGD(2), ea.LBFGS(0.4), ea.Linf()],
    ids=str,
)
def test_the_scale_of_the_logits_does_not_weaken_an_attack(method, target):
    network, images = Linear(classes=10), random_images(40) // 2 + 64
    wide, narrow, tiny = (
        ea.attack(lambda x, s=scale: s * network(x), images, None, method, 350, target=target)
        for scale in (8, 2**-4, 2**-10)
    )
    assert wide.success.any()
    assert min(narrow.success.sum(), tiny.success.sum()) >= 0.95 * wide.success.sum() - 1
    assert isinstance(method, ea.FGSM | ea.LBFGS) or torch.equal(wide.success, tiny.success)


@pytest.mark.parametrize(("classes", "deviation"), [(10, 7), (1000, 3)])
def test_the_logits_of_a_usual_network_are_left_much_as_they_are(classes, deviation):
    logits = deviation * torch.randn(99, classes, generator=torch.Generator().manual_seed(0))
    goal = Goal.of(WrongClass(), OutputKind("logits").read(logits), labels=logits.argmax(1))
    assert 0.8 < goal.sharpness.median() < 1.25


METHODS = [
    ea.Linf(6 / 255), ea.Linf(6 / 255, "random"), ea.L2(0.4), ea.L2(0.4, "cma"), ea.Pixel(1),
    ea.Pixel(3), ea.Pixel(2, "de", 10), ea.Patch(2), ea.FGSM(6 / 255), ea.PGD(6 / 255, 10),
    ea.LBFGS(0.4), ea.SparsePGD(2),
]  # fmt: skip


@settings(max_examples=400)
@given(
    seed=st.integers(0, 10**6),
    classes=st.sampled_from([2, 4, 30]),
    method=st.sampled_from(METHODS),
    access=st.sampled_from(["scores", "scores", "top5", "label"]),
    scale=st.sampled_from([1, 30]),
    decimals=st.sampled_from([None, None, 0, 1, 2]),
    noise=st.sampled_from([0, 0, 0.01, 3]),
    budget=st.sampled_from([1, 2, 3, 4, 8, 15, 40, 150]),
    cap=st.sampled_from([None, None, 1, 7, 60]),
)
def test_no_image_is_robust_after_a_search_without_an_informative_query(
    seed, classes, method, access, scale, decimals, noise, budget, cap
):
    """The model keeps its own log, and the optimum of each threat is worked out apart."""
    network, image = Linear(classes=classes, seed=seed), random_images(1, seed=seed) // 2 + 64
    log = []

    def model(x):
        exact = scale * network(x)
        outputs = exact + noise * torch.randn_like(exact)
        if decimals is not None:
            outputs = outputs.softmax(1).round(decimals=decimals)
        shown = outputs.argmax(1, True) if access == "label" else outputs
        log.extend(zip((x * 255).round().flatten(1).tolist(), shown.tolist(), strict=True))
        return outputs

    options = {"access": access, "max_queries": cap}
    try:
        result = ea.attack(model, image, network.predict(image), method, budget, seed, **options)
    except ea.InputError:
        assert access != "scores" or decimals is not None
        return
    assert result.summary()["total_queries"] == len(log) <= min(budget, cap or budget)
    if result.status[0] == ROBUST:
        original, first_answer = log[0]
        assert any(sent != original and answer != first_answer for sent, answer in log)
    if isinstance(method, ea.Linf | ea.FGSM | ea.PGD) and not noise and decimals is None:
        lead = (network.weight - network.weight[result.labels[0]]).detach()
        optimum = (lead @ (image.flatten() - 128.0) + method.threat.bound * lead.abs().sum(1)).max()
        assert optimum > 0 or not result.success[0]
        if classes == 2 and method.needs_gradients and optimum > 0:
            assert result.status[0] != ROBUST


def test_independent_sigmoids_are_probabilities():
    network = Linear()
    model = lambda x: network(x).sigmoid()  # noqa: E731
    fooled = ea.fool(model, SHAPE, budget=400)
    assert torch.allclose(fooled.confidence, model(fooled.images / 255).diagonal())
    result = ea.attack(model, IMAGES, None, ea.Linf(), 50)
    assert torch.allclose(result.confidence, model(result.adversarial / 255).amax(1))
    assert fooled.confidence.min() > 0.99 and np.isfinite(result.summary()["mean_confidence"])
