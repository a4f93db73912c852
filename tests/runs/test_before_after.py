"""Two models on the same images, a baseline as a gate, several seeds, and dry runs."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import evo_attack as ea
from evo_attack.results.before_after import paired_interval
from evo_attack.testing.toys import Linear, random_images
from tests.servers.fake import FakeServer

MODELS = """
import torch

def threshold(at):
    def model(x):
        lead = (x.mean((1, 2, 3)) * 255 - at) / 20
        return torch.stack([-lead, lead], 1)
    return model

firm, frail = threshold(100), threshold(125)
"""
NOISE = ("--eps", "8/255", "--budget", 20)


@pytest.fixture
def study(command):
    """Light images that lie 30 levels from one model's boundary, and 5 from the other's."""
    Path("nets.py").write_text(MODELS)
    labels = np.arange(40) % 2
    images = np.where(labels, 130, 60).reshape(40, 1, 1, 1) + np.zeros((40, 8, 8, 3))
    np.savez("images.npz", images=images.astype(np.uint8), labels=labels)
    return command


def test_the_paired_interval_keeps_its_confidence():
    pairs, gain, loss = 40, 0.05, 0.2
    covered = sum(
        math.comb(pairs, up) * math.comb(pairs - up, down)
        * gain**up * loss**down * (1 - gain - loss) ** (pairs - up - down)
        for up in range(pairs + 1) for down in range(pairs + 1 - up)
        if (ends := paired_interval(up, down, pairs, 0.95))[0] <= gain - loss <= ends[1]
    )  # fmt: skip
    assert 0.94 < covered < 0.98


def test_a_baseline_fails_only_a_model_that_is_clearly_worse(study):
    def run(model, *more):
        code, printed, complaint = study("fgsm", f"nets.py:{model}", "images.npz", *more, "--json")
        return code, printed and json.loads(printed), complaint

    run("firm", *NOISE, "--limit", 30, "--seed", 4, "--out", "firm")
    assert run("firm", *NOISE, "--baseline", "firm")[0] == 0
    code, summary, complaint = run("frail", *NOISE, "--baseline", "firm", "--out", "frail")
    _, row = summary["baseline"]["rows"]
    assert (code, row["before"], row["after"], row["change"]) == (3, 30, 15, -0.5)
    assert row["low"] < -0.5 < row["high"] < 0 and "clearly worse" in complaint
    assert "Before and after" in Path("frail/report.html").read_text()
    code, summary, _ = run("firm", *NOISE, "--baseline", "frail")
    assert code == 0 and summary["baseline"]["rows"][1]["reading"] == "better"
    # A weaker attack must not pass for a better model.
    code, _, complaint = run("firm", *NOISE[:3], 10, "--baseline", "firm")
    assert code == 4 and "attacked harder" in complaint
    for options, message in [
        (("--limit", 20), "different images"),
        (("--out", "firm"), "its own baseline"),
        (("--eps", "4/255"), "share no threat"),
        (("--target", 0), "differ in their target"),
    ]:
        code, _, complaint = run("frail", "--baseline", "firm", *options)
        assert code == 2 and message in complaint


def test_a_run_that_leaves_out_a_threat_of_its_baseline_does_not_pass(study):
    usual = "images.npz", "--threats", "linf", "--budget", 10, "--linf"
    assert study("compare", "nets.py:firm", *usual, "2/255,8/255", "--out", "old")[0] == 0
    code, _, errors = study("compare", "nets.py:frail", *usual, "2/255", "--baseline", "old")
    assert code == 4 and "was not attacked under L-infinity 8/255" in errors


def test_one_lost_image_is_no_clear_change_and_other_pixels_are_refused(tmp_path):
    images = random_images(30)
    before = ea.attack(Linear(), images, ea.FGSM(2 / 255), out=tmp_path / "a")
    labels = before.labels.clone()
    labels[(~before.success).nonzero()[0]] += 1
    after = ea.attack(Linear(), images, labels % 4, ea.FGSM(2 / 255))
    changes = ea.before_and_after(before, after)
    assert changes.reading == "no clear change" and changes.table()["change"] == [-1 / 30] * 2
    assert changes.plot().axes
    ea.attack(Linear(), images // 2, ea.FGSM(2 / 255), out=tmp_path / "b")
    with pytest.raises(ea.InputError, match="pixels differ"):
        ea.before_and_after(tmp_path / "a", tmp_path / "b")


def test_an_audit_sees_a_loss_that_no_usual_bound_shows(study):
    Path("nets.py").write_text(MODELS.replace("threshold(125)", "threshold(112)"))
    dial = ("--max-queries", 3000, "--limit", 24)
    assert study("audit", "nets.py:firm", "images.npz", *dial, "--out", "firm")[0] == 0
    code, printed, _ = study("audit", "nets.py:frail", "images.npz", "--baseline", "firm", "--json")
    worse = [
        r["threat"] for r in json.loads(printed)["baseline"]["rows"] if r["reading"] == "worse"
    ]
    assert code == 3 and worse and "L-infinity 8/255" not in worse


@pytest.mark.parametrize(
    ("gate", "code"), [("0.9", 3), ("0.9@nets.py:firm", 0), ("linf=90%@1", 3), ("0.9@3", 2)]
)
def test_a_gate_may_name_its_model(study, gate, code):
    arguments = ("--threats", "linf", "--linf", "8/255", "--budget", 12, "--last-budget", 0)
    returned, printed, _ = study(
        "compare", "nets.py:frail", "nets.py:firm", "images.npz", *arguments, "--fail-under", gate
    )
    assert returned == code and ("clearly more robust" in printed or code == 2)


def test_several_seeds_share_their_images_and_give_an_interval(command):
    arguments = ("pixel", "demo:mnist", "demo:mnist", "--pixels", 8, "--budget", 30, "--limit", 20)
    code, printed, _ = command(*arguments, "--runs", 3, "--seed", 5, "--out", "three", "--json")
    summary, results = json.loads(printed), ea.load_result("three")
    alone = ea.attack("demo:mnist", "demo:mnist", None, ea.Pixel(8), 30, 5, limit=20)
    assert code == 0 and summary["seeds"] == [5, 6, 7]
    assert torch.equal(results[0].adversarial, alone.adversarial)
    assert all(torch.equal(own.index, alone.index) for own in results)
    rates = np.array([own.success_within(30) for own in results])
    reach = 4.3027 * rates.std(ddof=1) / 3**0.5
    assert reach > 0 and summary["spread"]["success_rate"]["interval"] == pytest.approx(
        [max(rates.mean() - reach, 0), rates.mean() + reach], abs=1e-4
    )
    ever = torch.stack([own.success for own in results]).any(0)
    assert summary["robust"] + summary["inconclusive"] == (alone.correct & ~ever).sum()
    printed = command(
        *arguments[:-3], 60, "--limit", 20, "--runs", 3, "--seed", 5, "--out", "three"
    )[1]
    assert "robust in all 3 runs, within 60" in printed


def test_runs_that_agree_claim_no_interval(command):
    arguments = ("fgsm", "demo:mnist", "demo:mnist", "--limit", 10, "--runs", 2, "--out", "two")
    printed, page = command(*arguments)[1], Path("two/report.html").read_text()
    assert "runs agree" in printed and "runs agree" in page and "interval of" not in page


def test_all_targets_give_a_matrix(command):
    network, images = Linear(), random_images(20)
    result = ea.attack(network, images, ea.FGSM(4 / 255), target="all")
    matrix = result.success_by_target()
    for label, target in torch.cartesian_prod(torch.arange(4), torch.arange(4)).tolist():
        rows = (result.labels == label) & (result.targets == target)
        assert matrix[label, target].item() == pytest.approx(
            result.success[rows].float().mean().item(), nan_ok=True
        )
    printed = command("fgsm", "demo:cifar10", "demo:cifar10", "--limit", 10, "--target", "all")[1]
    assert "to each target" in printed and "0 airplane" in printed


@pytest.mark.parametrize(
    "arguments",
    [
        ("linf", "--eps", "1/255", "--budget", 30, "--runs", 2),
        ("l2", "--budget", 20, "--target", "all", "--class-names", 4, "--access", "label"),
        ("compare", "--threats", "linf", "--linf", "1/255", "--budget", 12),
        ("audit", "--max-queries", 500, "--no-surrogate"),
        ("fool", "--budget", 60),
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_dry_run_sends_nothing_and_bounds_the_real_one(command, arguments):
    np.savez("images.npz", images=random_images(8))
    with FakeServer() as server:
        verb, *options = arguments
        words = [verb, server.url(), *["images.npz"] * (verb != "fool"), *options, "--rate", 9999]
        words += ["--out", "run"]
        code, printed, _ = command(*words, "--dry-run", "--json")
        assert code == 0 and not server.requests and not Path("run").exists()
        most = json.loads(printed)
        command(*words)
        assert most["queries"] / 4 < server.received <= most["queries"]
        assert len(server.requests) <= most["requests"] <= most["queries"]
        received = server.received
        assert f"{received:,}" in command(*words, "--dry-run")[1] and server.received == received
