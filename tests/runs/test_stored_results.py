"""A stored result belongs to its model and data, and is never harmed."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import evo_attack as ea
from evo_attack.oracle.statistics import LOST
from evo_attack.storage import checkpoints
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.probes import CAUSE
from evo_attack.testing.toys import SHAPE, Linear, convolutional, random_images, same_results
from tests.servers.fake import FakeServer

IMAGES = random_images(12)
TRAINING = ea.Training("plain", epochs=1, judging_steps=1, final_images=0)
FORMAT_1 = Path(__file__).parent / "format-1"


class Deployment:
    """A function whose code stays the same, whatever stands behind it."""

    def __init__(self, network):
        self.network = network

    def __call__(self, x):
        return self.network(x)


def down(x):
    raise ConnectionError("The server is down.")


def stop_at(share):
    def stop(now):
        if now.fraction > share:
            raise KeyboardInterrupt

    return stop


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if "checkpoint" not in path.parts}


def steeper(network, factor):
    """The same on every clean image, and so many times as sensitive around it."""

    def model(x):
        clean = IMAGES[torch.cdist(x.flatten(1), IMAGES.flatten(1) / 255).argmin(1)] / 255
        return network(clean) + factor * (network(x) - network(clean))

    return model


FORMS = {
    "logits": lambda scores: scores,
    "probabilities": lambda scores: (9 * scores).softmax(1),
    "labels": lambda scores: torch.eye(4)[scores.argmax(1)],
    "noisy": lambda scores: scores + 0.003 * torch.randn_like(scores),
}


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_differs_only_near_the_images_is_told_apart(tmp_path, form, interrupted):
    robust, weak = (steeper(Linear(), factor) for factor in (0.5, 3))
    model = Deployment(lambda x: FORMS[form](robust(x)))
    run = partial(ea.attack, model, IMAGES, None, ea.Linf(2 / 255), 60, unit_size=6, out=tmp_path)
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            run(progress=stop_at(0.8))
    else:
        first, again = run(), run()
        assert same_results(first, again) and again.seconds == round(first.seconds, 3)
        assert "read back" in again.notes[-1] and "read back" not in str(first.notes)
    model.network = lambda x: FORMS[form](weak(x))
    with pytest.raises(ea.InputError, match="model has changed"):
        run()


def test_a_redeployed_server_does_not_pass_on_the_old_verdict(command):
    with FakeServer() as server:
        arguments = ("linf", server.url(), "demo:cifar10", "--labels", "predicted", "--limit", 4)
        arguments += ("--eps", "1/255", "--budget", 30, "--fail-under", 0.2, "--out", "ci")
        assert command(*arguments)[0] == 0
        code, printed, _ = command(*arguments)
        assert code == 0 and "read back" in printed
        server.model.weight.data[:, :8] += 3
        server.model.weight.data[0] *= 1.1
        code, _, complaint = command(*arguments)
    assert code == 2 and "model has changed" in complaint and "To go on" not in complaint


def test_an_edit_that_no_probe_shows_is_refused_too(tmp_path):
    network = Linear()
    ea.attack(lambda x: network(x), IMAGES, budget=9, out=tmp_path)
    with pytest.raises(ea.InputError, match="in its code"):
        ea.attack(lambda x: network(x) * (x.amax() > 0), IMAGES, budget=9, out=tmp_path)


def test_a_result_is_not_handed_over_unchecked_when_max_queries_is_spent(tmp_path):
    run = partial(ea.attack, images=IMAGES, max_queries=12, budget=1)
    for _ in range(2):  # its weights vouch for it
        assert run(Linear(), out=tmp_path / "module").summary()["total_queries"] == 12
    run(Deployment(Linear()), out=tmp_path / "function")
    with pytest.raises(ea.InputError, match="no room to check"):
        run(Deployment(Linear(seed=1)), out=tmp_path / "function")


def test_a_resumed_comparison_keeps_to_max_queries(tmp_path):
    model, methods = Linear(), [ea.FGSM(), ea.Pixel(), ea.Linf(1 / 255)]
    run = partial(ea.compare, model, IMAGES, None, methods, 60, max_queries=800, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(progress=stop_at(0.72))
    for _ in range(3):
        assert run().summary()["total_queries"] == model.received <= 800


@pytest.mark.parametrize("change", ["label", "pixel"])
def test_every_item_of_a_dataset_is_part_of_the_run(tmp_path, change):
    images, labels = random_images(40), torch.arange(40) % 4
    ea.attack(Linear(), TensorDataset(images, labels), budget=1, out=tmp_path)
    (labels if change == "label" else images)[39] ^= 1
    with pytest.raises(ea.InputError, match="pixels and labels checksum"):
        ea.attack(Linear(), TensorDataset(images, labels), budget=1, out=tmp_path)


def test_other_starting_weights_or_operators_are_refused(tmp_path):
    train = partial(ea.train, images=IMAGES, labels=[0, 1] * 6, method=TRAINING, out=tmp_path / "a")
    train(convolutional())
    with pytest.raises(ea.InputError, match="weights checksum"):
        train(convolutional(seed=1))

    def scaling(scale):
        return lambda toolbox: toolbox.register("mutate", toolbox.mutate, scale=scale)

    run = partial(ea.attack, Linear(), IMAGES, None, ea.Pixel(1, "de", 4), 20, out=tmp_path / "b")
    assert same_results(run(customise=scaling(0.5)), run(customise=scaling(0.5)))
    with pytest.raises(ea.InputError, match="customise code"):
        run(customise=scaling(0.9))


def test_a_customise_that_keeps_count_is_still_the_same(tmp_path):
    calls = 0

    def counting(_):
        nonlocal calls
        calls += 1

    run = partial(ea.attack, Linear(), IMAGES, budget=20, out=tmp_path, customise=counting)
    assert same_results(run(), run()) and calls == 1


RUNS = {
    "attack": lambda model, out: ea.attack(model, IMAGES, None, ea.Linf(), 30, out=out),
    "patch": lambda model, out: ea.attack(model, IMAGES, None, ea.UniversalPatch(0.2, 9), out=out),
    "fool": lambda model, out: ea.fool(model, SHAPE, budget=60, out=out),
    "compare": lambda model, out: ea.compare(model, IMAGES, None, [ea.Linf()], 30, out=out),
    "train": lambda _, out: ea.train(convolutional(), IMAGES, [0, 1] * 6, TRAINING, out=out),
}


@pytest.mark.parametrize("kind", RUNS)
def test_a_finished_run_is_never_harmed(tmp_path, kind):
    model = Deployment(Linear())
    RUNS[kind](model, tmp_path)
    assert "read back" in RUNS[kind](model, tmp_path).summary()["notes"][-1]
    before, model.network = contents(tmp_path), down
    if kind != "train":
        with pytest.raises(ea.ModelError):
            RUNS[kind](model, tmp_path)
    for folder in list(tmp_path.rglob("checkpoint")):
        shutil.rmtree(folder)
    with pytest.raises(ea.InputError, match="lost files"):
        RUNS[kind](model, tmp_path)
    assert contents(tmp_path) == before and RunFolder(tmp_path).record()["state"] == "finished"


@pytest.mark.parametrize("lost", ["unit-0", "witness"])
def test_finished_units_of_an_interrupted_run_are_kept_too(tmp_path, lost):
    run = partial(ea.attack, Linear(), IMAGES, None, ea.Linf(), 30, unit_size=4, out=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        run(progress=stop_at(0.8))
    table = (tmp_path / "results.csv").read_bytes()
    (tmp_path / f"checkpoint/{lost}.safetensors").unlink()
    with pytest.raises(ea.InputError, match="lost files"):
        run()
    assert (tmp_path / "results.csv").read_bytes() == table


def damage(path):
    content = bytearray(path.read_bytes())
    content[-40] ^= 0x10
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ("attack", "checkpoint/unit-0.*"),
        ("attack", "checkpoint/witness-nearest.*"),
        ("attack", "adversarial/*"),
        ("attack", "results.csv"),
        ("fool", "checkpoint/state.*"),
        ("fool", "images/*"),
        ("train", "model.pt2"),
    ],
)
def test_damage_to_a_finished_run_is_noticed(tmp_path, kind, pattern):
    RUNS[kind](Linear(), tmp_path)
    damage(path := next(tmp_path.glob(pattern)))
    with pytest.raises(ea.InputError, match=path.name):
        RUNS[kind](Linear(), tmp_path)


def test_damaged_answers_are_asked_for_again(tmp_path):
    model = Linear()
    run = partial(ea.attack, images=IMAGES, method=ea.Linf(3 / 255), budget=60)
    with pytest.raises(KeyboardInterrupt):
        run(model, out=tmp_path, progress=stop_at(0.8))
    lost = model.received
    damage(next(tmp_path.glob("checkpoint/*answers*")))
    with pytest.warns(ea.EvoAttackWarning, match="damaged"):
        resumed = run(model, out=tmp_path)
    assert same_results(resumed, run(Linear())) and resumed.overhead[LOST] == lost


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda scores: scores, {}),
        (lambda scores: scores.double().softmax(1), {"access": "top5"}),
        (lambda scores: scores.log_softmax(1), {"target": 7, "confidence": 0.5}),
    ],
)
def test_the_journal_of_a_thousand_classes_is_small_and_exact(tmp_path, form, options):
    network = Linear(classes=1000)
    model = Deployment(lambda x: form(network(x) + 2 * torch.eye(1000)[3]))
    run = partial(ea.attack, model, random_images(40), None, ea.Linf(4 / 255), 300, **options)
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=stop_at(0.8))
    size = sum(path.stat().st_size for path in tmp_path.glob("checkpoint/*answers*"))
    assert 0 < size / network.received < 100
    resumed = run(out=tmp_path)
    assert same_results(resumed, run()) and set(resumed.overhead) == {CAUSE}
    scores = network(resumed.adversarial / 255) + 2 * torch.eye(1000)[3]
    assert torch.allclose(resumed.confidence, scores.softmax(1).amax(1), rtol=1e-4)


def test_snapshots_bound_the_journal_of_a_fooling_run(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "INTERVAL", 1e9)
    with pytest.raises(KeyboardInterrupt):
        ea.fool(Linear(classes=1000), SHAPE, budget=20_000, out=tmp_path, progress=stop_at(0.9))
    assert sum(path.stat().st_size for path in tmp_path.glob("checkpoint/*")) < 20e6


@pytest.mark.parametrize("names", [21_000, None])
def test_too_many_large_fooling_images_are_refused_at_once(names):
    calls = []
    model = lambda x: calls.append(len(x)) or torch.zeros(len(x), 21_000)  # noqa: E731
    with pytest.raises(ea.InputError, match="at most 3,566 at a time"):
        ea.fool(ea.load_model(model, class_names=names), (3, 224, 224))
    assert sum(calls) == (0 if names else 32)


def test_an_interrupted_run_of_format_1_goes_on(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "interrupted", tmp_path / "run")
    run = partial(ea.attack, Linear(), IMAGES[:4], None, ea.Linf(4 / 255), 40, unit_size=2)
    resumed = run(out=folder, device="cpu")
    saved = RunFolder(FORMAT_1 / "interrupted").rows()
    assert resumed.queries[:2].tolist() == [int(row["queries"]) for row in saved]
    assert torch.equal(resumed.adversarial[2:], run(device="cpu").adversarial[2:])
    first_successes = [int(row["first_success"] or -1) for row in RunFolder(folder).rows()]
    assert first_successes == resumed.first_success.tolist()
    assert same_results(run(out=folder, device="cpu"), resumed)


def test_a_comparison_of_format_1_opens_and_loses_the_verdicts_that_had_no_evidence(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "comparison", tmp_path / "run")
    (old,) = json.loads((folder / "run.json").read_text())["summary"]["worst_case"]
    page = ea.write_report(folder).read_text()
    assert "--first=3" in page and "--limit" not in page
    table, methods = (
        (folder / "results.csv").read_bytes(),
        [ea.PGD(3 / 255), ea.Linf(3 / 255, "random")],
    )
    study = ea.compare(Linear(), IMAGES, None, methods, 9, first=3, device="cpu", out=folder)
    (case,) = study.summary()["worst_case"]
    assert (case["fooled"], case["robust"]) == (old["fooled"], 0)
    assert case["inconclusive"] == old["robust"] > 0
    assert (folder / "results.csv").read_bytes() == table


def test_a_label_only_run_of_format_1_is_probed_with_its_pictures(tmp_path):
    folder, network = shutil.copytree(FORMAT_1 / "labels", tmp_path / "run"), steeper(Linear(), 1)
    model = ea.load_model(lambda x: network(x).argmax(1), class_names=4)
    run = partial(ea.attack, model, IMAGES[:3], None, ea.Pixel(2), 30, device="cpu", out=folder)
    assert run().success.any()
    network = steeper(Linear(), 0)
    with pytest.raises(ea.InputError, match="model has changed"):
        run()
