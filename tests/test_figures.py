"""Every figure says what happened, and is saved."""

import json
import re
import shlex
from html import unescape
from pathlib import Path

import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import SHAPE, Linear, random_images
from tests.servers.fake import NAMES, FakeServer

IMAGES = random_images(20)


def text_of(page):
    return unescape(re.sub("<[^>]*>", "", Path(page).read_text()))


def test_rates_and_curves_end_at_the_budget_that_was_reached(command):
    result = ea.attack(Linear(), IMAGES, None, ea.Linf(1 / 255), 200, max_queries=200)
    summary = result.summary()
    assert 9 <= summary["least_budget"] <= summary["budget"] == result.queries.max() < 20
    assert (
        max(x for line in result.plot().axes[0].lines for x in line.get_xdata())
        == summary["budget"]
    )
    options = ("--limit", 20, "--budget", 200, "--max-queries", 200, "--out", "run")
    printed = command("linf", "demo:mnist", "demo:mnist", *options)[1] + text_of("run/report.html")
    assert "within 200" not in printed and re.search("within (9 to )?1\\d queries", printed)


@pytest.mark.parametrize(
    ("method", "options"), [(ea.Pixel(4, shrink=True), {}), (ea.Pixel(4), {"confidence": 0.9999})]
)
def test_curves_and_medians_use_the_first_success(method, options, tmp_path):
    def model(x):  # any change fools it
        return torch.stack([x.new_full((len(x),), 0.5), 2 * x.amax((1, 2, 3))], 1) + 2

    result = ea.attack(model, torch.zeros(3, 1, 6, 6), None, method, 60, out=tmp_path, **options)
    assert result.first_success.tolist() == [3] * 3 and result.queries.min() > 3
    assert result.summary()["median_queries_to_fool"] == 3
    assert (result.success_within(2), result.success_within(3)) == (0, 1)
    assert result.plot().axes[0].lines[0].get_ydata()[:3].tolist() == [0, 0, 100]
    assert "median success took 3 queries" in text_of(tmp_path / "report.html")


def test_a_model_that_gives_labels_has_no_confidence(command):
    def label_alone(_, record):
        return 200, {"label": record[0]["label"]}

    with FakeServer(tamper=label_alone) as server:
        model = ea.load_model(server.url("image"), class_names=NAMES, shape=SHAPE, rate=1000)
        result = ea.attack(model, IMAGES[:3], None, ea.Linf(0.2), 60, out="run")
        fooled = ea.fool(model, budget=80, confidence=0.99, out="fool")
        replayed = ea.replay(result, model).summary()
    assert result.success.all() and result.confidence.isnan().all()
    assert result.clean_confidence.isnan().all() and result.summary()["mean_confidence"] is None
    assert fooled.success.any() and fooled.summary()["median_confidence"] is None
    assert replayed["mean_confidence"] is None
    assert "100% " not in text_of("run/report.html") and "100.00%" not in text_of(
        "fool/report.html"
    )
    Path("net.py").write_text("def label(x): return (x.mean((1, 2, 3)) > 0.13).long()")
    options = ("--labels", "predicted", "--class-names", 2, "--eps", 0.3, "--limit", 9)
    printed = command("linf", "net.py:label", "demo:mnist", *options)[1]
    assert re.search("wrong class\\W+not available", printed) and "not known: no labels" in printed


def test_a_list_of_labels_is_never_given_scores_of_one():
    def renamed(key):
        return lambda _, record: (200, [{"label": e["label"], key: e["score"]} for e in record])

    with FakeServer(tamper=renamed("confidence")) as server:
        model = ea.load_model(server.url("image"), class_names=NAMES)
        expected = Linear()(IMAGES[:2] / 255).softmax(1).amax(1)
        assert torch.allclose(ea.attack(model, IMAGES[:2], budget=1).confidence, expected)
        server.tamper = renamed("weight")
        with pytest.raises(ea.ModelError, match="no score"):
            ea.attack(model, IMAGES[:2], budget=1)


def test_two_settings_of_one_method_each_have_a_name_and_a_command(command):
    methods = [ea.PGD(0.1, steps=1), ea.PGD(0.1), ea.PGD(0.1)]
    comparison = ea.compare("demo:mnist", "demo:mnist", None, methods, limit=10, out="both")
    titles = [trial["method"] for trial in comparison.summary()["trials"]]
    assert titles == ["PGD, steps=1", "PGD", "PGD #2"]
    commands = re.findall("evo-attack pgd .*", text_of("both/report.html"))
    for trial, line in zip(comparison.trials, commands, strict=True):
        repeated = json.loads(command(*shlex.split(line)[1:], "--json")[1])
        assert repeated["queries"] == trial.result.queries.sum()
        assert trial.result.plot()._repr_png_().startswith(b"\x89PNG")


def test_every_query_is_in_a_total(tmp_path, command):
    model = Linear()
    for _ in range(2):  # the second time it is read back
        methods = [ea.L2(), ea.L2(search="cma")]
        study = ea.compare(model, IMAGES, None, methods, 20, access="label", out="study")
        summary = study.summary()
        assert any(trial["skipped"] for trial in summary["trials"])
        assert summary["total_queries"] == model.received
    model = Linear()
    summary = ea.attack(model, IMAGES, None, ea.UniversalPatch(steps=3)).summary()
    assert summary["total_queries"] == model.received > summary["queries"]
    arguments = ("universal-patch", "demo:mnist", "demo:mnist", "--limit", 10, "--steps", 3)
    printed = command(*arguments, "--out", "patch")[1]
    total = json.loads(Path("patch/run.json").read_text())["summary"]["total_queries"]
    assert re.search(f"Queries in all\\W+{total} ", printed) and total > 24
    assert "within 1,000" not in printed + text_of("patch/report.html")
    printed = command(*arguments, "--runs", 2, "--out", "patches")[1]
    for text in (printed, text_of("patches/report.html")):
        assert "in all 2 runs, at one random placement each" in text
    for page in ("patch/report.html", "patches/report.html"):
        assert not re.search("larger budget|against queries", Path(page).read_text())


def test_the_patchs_headline_is_a_point_of_its_plot():
    method = ea.UniversalPatch(steps=20)
    summary = ea.attack("demo:cifar10", "demo:cifar10", None, method, limit=40).summary()
    point = {"area": 0.1, "fooled": summary["fooled"], "attacked": summary["attacked"]}
    assert [p for p in summary["success_by_area"] if p["area"] == 0.1] == [point]


def test_the_gate_and_transfers_are_saved(command):
    options = ("--limit", 10, "--eps", 0.3, "--fail-under", 0.5, "--out", "gate")
    assert command("fgsm", "demo:mnist", "demo:mnist", *options)[0] == 3
    assert json.loads(Path("gate/run.json").read_text())["gate"]["outcome"] == "failed"
    assert "outcome: failed" in text_of("gate/report.html")
    command("replay", "gate", "demo:mnist", "--jpeg", 50)
    assert "also fool demo:mnist after JPEG at quality 50" in text_of("gate/report.html")

    options = ("--budget", 300, "--transfer-to", "demo:mnist", "--json", "--out", "fool")
    transfer = json.loads(command("fool", "demo:mnist", *options)[1])["transfer"]
    assert json.loads(Path("fool/run.json").read_text())["replays"] == [transfer]
    assert "also fool demo:mnist" in text_of("fool/report.html")


def test_what_a_label_only_model_gives_away_is_by_labels_alone():
    network = Linear()
    model = ea.load_model(lambda x: network(x).argmax(1), class_names=4)
    (case,) = ea.compare(model, IMAGES, None, [ea.Linf()], 50).summary()["worst_case"]
    assert case["fooled_with_labels"] == case["fooled"] > 0
