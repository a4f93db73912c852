"""One call gives a verdict, against models whose least changes are known."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import evo_attack as ea
from evo_attack.results.audit import _rank_of_lower_limit
from evo_attack.storage.probes import CAUSE
from evo_attack.testing.toys import SHAPE, Linear, levels, random_images
from tests.servers.fake import FakeServer
from tests.servers.home_made import HomeMadeServer, pixels

IMAGES = random_images(12) // 2 + 64


@pytest.fixture
def no_pages(monkeypatch):
    monkeypatch.setattr("evo_attack.api.folders.write_report", lambda run: None)


def leads(network, images=IMAGES):
    """Of a linear model of two classes: each image's lead, and the weights behind it."""
    weight = (network.weight[1] - network.weight[0]).detach()
    return ((images.flatten(1) - 128.0) @ weight).abs(), weight


class Brightness(nn.Module):
    """Dark or light, which no small change alters. With `steps`, its gradients are zero."""

    def __init__(self, steps=False):
        super().__init__()
        self.steps = steps

    def forward(self, x):
        mean = (levels(x).round() if self.steps else levels(x)).mean((1, 2, 3)) - 128
        return torch.stack([-mean, mean], 1).float() / 20


def test_it_finds_a_linear_models_least_changes():
    network = Linear(classes=2)
    audit = ea.audit(network, IMAGES, max_queries=6000)
    summary, (lead, weight) = audit.summary(), leads(network)
    assert audit.least["linf"].tolist() == (lead // weight.norm(1) + 1).tolist()
    optimum = lead / weight.norm() / 255
    assert (optimum <= audit.least["l2"]).all() and (
        audit.least["l2"] < 1.15 * optimum + 0.02
    ).all()
    for case in summary["worst_case"]:
        if case["family"] == "linf":
            assert case["robust"] == (lead >= case["bound"] * weight.norm(1)).sum()
    assert summary["total_queries"] == network.received <= 6000
    assert summary["fooling"]["fooled"] and summary["surrogates"] == []
    assert audit.verdict.code == "easily_fooled" and not audit.findings
    assert [line["has"] for line in summary["attackers"]] == ["gradients", "scores", "labels"]
    assert (audit.least["patch"][audit.least["pixel"] == 1] == 1).all()


@pytest.mark.parametrize("steps", [False, True])
def test_a_model_that_holds_is_told_from_one_whose_gradients_are_zero(steps):
    offsets = torch.tensor([-40, 40, -50, 50] if not steps else [-1, 1, -5, 5]).view(4, 1, 1, 1)
    images = (128 + offsets.expand(4, *SHAPE)).byte()
    audit = ea.audit(Brightness(steps), images, max_queries=3000)
    assert (audit.least["linf"] <= 1.5 * offsets.abs().flatten() + 3).all()
    if steps:
        assert audit.verdict.code == "easily_fooled" and not audit.summary()["errors"]
        assert "no_gradient" in audit.summary()["finding_codes"]
    else:
        assert audit.verdict.code == "held"
        assert all(case["robust"] == 4 for case in audit.summary()["worst_case"])


@pytest.mark.parametrize("answers", ["scores", "label", "constant"])
def test_a_model_without_gradients_gets_a_surrogate_and_no_kind_verdict(answers):
    network = Linear(classes=2)

    def served(x):
        scores = network(torch.as_tensor(x)).detach()
        return {"scores": scores, "label": scores.argmax(1), "constant": 0 * scores}[answers]

    model = ea.load_model(served, class_names=2, input_type="numpy")
    summary = ea.audit(model, IMAGES, max_queries=1000, limit=8).summary()
    assert summary["total_queries"] == network.received <= 1000
    assert summary["surrogates"] == ["demo:cifar10"]
    assert summary["verdict"] == ("inconclusive" if answers == "constant" else "easily_fooled")


def test_survivors_of_a_search_that_was_still_succeeding_are_not_robust():
    network, images = Linear((3, 16, 16), classes=2), random_images(60, (3, 16, 16)) // 4 + 96
    model = ea.load_model(lambda x: network(torch.as_tensor(x)).detach(), input_type="numpy")
    audit = ea.audit(model, images, max_queries=9000, limit=30, surrogate=None)
    lead, weight = leads(network, images[audit.index])
    (case,) = (c for c in audit.summary()["worst_case"] if c["threat"] == "L-infinity 2/255")
    assert case["inconclusive"] > 0 and audit.summary()["surrogates"] == []
    assert case["robust"] <= (lead >= 2 * weight.norm(1)).sum() + 3


def test_it_takes_the_options_that_the_check_finds():
    network = ea.load_model("demo:cifar10")
    model = ea.load_model(
        lambda x: network(x.flip(1)), shape=network.shape, class_names=network.class_names
    )
    summary = ea.audit(model, "demo:cifar10", max_queries=2500, limit=8).summary()
    assert summary["check"]["better"] == {"channel_order": "bgr"}
    assert "options_changed" in summary["finding_codes"] and summary["correct"] >= 6


def test_it_resumes_is_topped_up_and_opens_again(tmp_path, no_pages):
    def stop(now):
        if now.fraction > 0.5:
            raise KeyboardInterrupt

    network = Linear(classes=2)
    model = ea.load_model(lambda x: network(torch.as_tensor(x)).detach(), input_type="numpy")
    run = partial(ea.audit, model, IMAGES, surrogate=None, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(max_queries=1600, progress=stop)
    small = run(max_queries=1600)
    assert small.summary()["total_queries"] == network.received <= 1600
    before = network.received
    assert run(max_queries=1600).notes[0].code == "read_back" and network.received <= before + 25
    large = run(max_queries=4000)
    summary, kept = large.summary(), torch.isin(large.index, small.index)
    assert summary["total_queries"] == network.received <= 4000 and summary["overhead"][CAUSE] <= 75
    assert summary["queries"] > 0.85 * network.received and len(large.index) > len(small.index)
    assert all((large.least[name][kept] <= least).all() for name, least in small.least.items())
    (tmp_path / "results.csv").write_text("saved again by a spreadsheet")
    loaded = ea.load_result(tmp_path)
    assert loaded.summary() == summary and loaded.table() == large.table()
    network = Linear(classes=2, seed=1)
    with pytest.raises(ea.InputError, match="model has changed"):
        run(max_queries=8000)
    assert ea.load_result(tmp_path).summary()["worst_case"] == summary["worst_case"]


def test_a_few_queries_show_no_image_to_be_robust():
    images = (128 + torch.tensor([-40, 40, -50, 50]).view(4, 1, 1, 1).expand(4, *SHAPE)).byte()
    assert ea.audit(Brightness(), images, max_queries=700).verdict.code == "inconclusive"


def test_a_step_that_is_new_does_not_vouch_for_the_model(tmp_path, monkeypatch, no_pages):
    def offline(*_):
        raise ea.InputError("It cannot be downloaded.")

    network = Linear()
    model = ea.load_model(lambda x: network(torch.as_tensor(x)).detach(), input_type="numpy")
    with monkeypatch.context() as patched:
        patched.setattr("evo_attack.tasks.audit.load_surrogates", offline)
        audit = ea.audit(model, IMAGES, max_queries=600, out=tmp_path)
    assert "no_surrogate" in audit.summary()["finding_codes"]
    network = Linear(seed=1)
    with pytest.raises(ea.InputError, match="model has changed"):
        ea.audit(model, IMAGES, max_queries=900, out=tmp_path)


def test_a_model_of_one_output_is_audited(tmp_path, no_pages):
    network = Linear()
    audit = ea.audit(lambda x: network(x)[:, 0], IMAGES[:1], max_queries=500, out=tmp_path)
    lead = (IMAGES[0].flatten() - 128.0) @ network.weight[0].detach()
    assert audit.least["linf"].item() == lead.abs() // network.weight[0].norm(1) + 1


def test_threats_that_jpeg_rules_out_are_named():
    with HomeMadeServer(read=lambda request: pixels(request.body)) as server:
        model = ea.load_model(server.url(), protocol="image", send="jpeg", rate=9999, class_names=4)
        audit = ea.audit(model, IMAGES[:2], max_queries=500, surrogate=None)
    assert set(audit.least) == {"linf", "l2"}
    assert audit.summary()["total_queries"] == len(server.requests)
    assert "threats_left_out" in audit.summary()["finding_codes"]


def test_a_served_model_is_audited_within_its_cap(command):
    np.savez("images.npz", images=IMAGES)
    with FakeServer(faults=0.02, latency=0) as server:
        server.luck.randrange = lambda count: 0
        arguments = (server.url(), "images.npz", "--max-queries", 800, "--rate", 9999)
        code, printed, _ = command(
            "audit", *arguments, "--first-wait", 0.001, "--fail-under", "linf=0.9", "--json"
        )
    summary = json.loads(printed)
    assert summary["total_queries"] == server.received <= 800
    assert code == 3 and summary["gate"]["outcome"] == "failed"
    assert "gate's outcome: failed" in Path(summary["folder"], "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_queries": 99}, "500 or more"),
        ({"minutes": 0}, "minutes must be"),
        ({"max_queries": 500, "limit": 12}, "too few"),
    ],
)
def test_a_dial_that_cannot_work_is_refused(options, message):
    with pytest.raises(ea.InputError, match=message):
        ea.audit(Linear(), IMAGES, **options)


def test_minutes_follow_the_clock(monkeypatch):
    network = Linear()
    monkeypatch.setattr("time.perf_counter", lambda: network.received / 20 + 1e-6)
    audit = ea.audit(network, IMAGES, minutes=2)
    assert 60 < network.received / 20 <= 130 and audit.verdict.code == "easily_fooled"


def test_the_interval_of_a_median_has_the_tabulated_ranks():
    assert [_rank_of_lower_limit(count) + 1 for count in (5, 6, 20, 100)] == [0, 1, 6, 40]
