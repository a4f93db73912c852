import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

import cppn
import evo_attack as ea
from evo_attack.storage.folder import RunFolder
from evo_attack.testing.toys import SHAPE, Linear, convolutional

each_encoding = pytest.mark.parametrize(
    "encoding",
    [
        ea.Shapes(),
        ea.Direct(),
        ea.CPPN(),
        ea.Direct.paper(),
        ea.CPPN.paper(30),
        ea.GradientAscent(),
    ],
    ids=str,
)


@each_encoding
def test_confidence_is_that_of_the_saved_image(encoding, tmp_path):
    model = Linear()
    fooled = ea.fool(model, SHAPE, encoding, budget=700, out=tmp_path)
    rows = RunFolder(tmp_path).rows()
    saved = torch.from_numpy(np.stack([Image.open(tmp_path / row["image"]) for row in rows]))
    assert torch.equal(saved.permute(0, 3, 1, 2), fooled.images)
    assert torch.allclose(model(fooled.images / 255).softmax(1).diagonal(), fooled.confidence)
    assert [float(row["confidence"]) for row in rows] == pytest.approx(fooled.confidence.tolist())
    assert (tmp_path / "gallery.png").exists() and (tmp_path / "confidence.png").exists()
    medians = fooled.history.select("median")
    assert medians == sorted(medians) and medians[-1] > medians[0]


@each_encoding
@pytest.mark.parametrize("budget", [2, 3, 37, 450])
@pytest.mark.parametrize("classes", [4, 300])
def test_every_query_is_counted(encoding, budget, classes):
    model = Linear(classes=classes)
    fooled = ea.fool(model, SHAPE, encoding, budget)
    assert budget / 2 <= fooled.queries == model.received <= budget
    assert fooled.overhead == {} and len(fooled.images) == classes


@each_encoding
def test_a_seed_fixes_the_result_whatever_the_batch_size_or_default_device(encoding):
    model = Linear()
    first = ea.fool(model, SHAPE, encoding, 500, seed=1, device="cpu")
    with torch.device("meta"):
        again = ea.fool(model, SHAPE, encoding, 500, seed=1, batch_size=3, device="cpu")
    assert torch.equal(first.images, again.images) and first.queries == again.queries
    assert not torch.equal(first.images, ea.fool(model, SHAPE, encoding, 500, seed=2).images)


@each_encoding
def test_the_users_things_come_back_untouched(encoding):
    model, states = convolutional().train(), (torch.get_rng_state(), random.getstate())
    ea.fool(model, SHAPE, encoding, 100)
    assert model.training and model[1].num_batches_tracked == 0
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


@pytest.mark.parametrize("encoding", [ea.Shapes(), ea.Direct()], ids=str)
def test_the_search_nears_a_linear_models_optimum(encoding):
    model = Linear((1, 8, 8), classes=2)
    lead = (model.weight[1] - model.weight[0]).detach()
    found = ea.fool(model, (1, 8, 8), encoding, 2000).images.flatten(1) - 128.0
    assert (found[1] @ lead) > 0.95 * 127 * lead.abs().sum() < -(found[0] @ lead)


@pytest.mark.parametrize("encoding", [ea.Shapes(), ea.Direct(), ea.CPPN()], ids=str)
def test_a_real_network_is_fooled_and_the_run_stops_there(encoding):
    fooled = ea.fool("demo:mnist", None, encoding, 8000, confidence=0.99, classes=["2", 7, 3])
    assert fooled.classes.tolist() == [2, 7, 3] and fooled.success.all()
    assert (fooled.confidence >= 0.99).all() and fooled.queries < 4000


def test_a_short_run_does_not_pass_for_a_model_that_is_hard_to_fool():
    short, whole = (ea.fool("demo:mnist", budget=budget, confidence=0.99) for budget in (100, 9000))
    assert [note.code for note in short.notes] == ["still_rising"] and whole.notes == []


def test_the_papers_settings():
    paper = ea.Direct.paper()
    assert [paper.rate_at(generation) for generation in (999, 1000, 2000)] == [0.1, 0.05, 0.025]
    fooled = ea.fool(Linear(), SHAPE, paper, generations=3)
    assert fooled.history.select("queries")[:2] == [200, 400] and 600 < fooled.queries <= 604


def test_probabilities_are_reported_as_they_are():
    network = Linear()
    fooled = ea.fool(lambda x: network(x).softmax(1), SHAPE, budget=300)
    assert torch.allclose(fooled.confidence, ea.fool(network, SHAPE, budget=300).confidence)


def test_luck_is_no_confidence():
    fooled = ea.fool(lambda x: 9 * torch.randn(len(x), 3), SHAPE, budget=3000, confidence=0.99)
    assert not fooled.success.any() and "vary" in fooled.notes[0] and fooled.queries <= 3000


def test_constant_and_broken_models():
    assert "never moved" in ea.fool(lambda x: torch.zeros(len(x), 3), SHAPE, budget=50).notes[0]
    with pytest.raises(ea.ModelError, match="NaN"):
        ea.fool(lambda x: torch.full((len(x), 3), torch.nan), SHAPE, budget=50)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": None}, "input size"),
        ({"shape": (3, 9000, 9000)}, "limit"),
        ({"classes": [4]}, "0 to 3"),
        ({"classes": [1, 1]}, "twice"),
        ({"budget": 1}, "budget"),
        ({"access": "top0"}, "access"),
        ({"encoding": "cppn"}, "CPPN()"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ea.InputError, match=message):
        ea.fool(Linear(), **{"shape": SHAPE} | options)


def test_the_command_its_genomes_and_their_posters(command, tmp_path):
    arguments = ("--encoding", "cppn", "--classes", "cat, 8", "--budget", 600, "--out", "run")
    code, printed, _ = command(
        "fool", "demo:cifar10", *arguments, "--transfer-to", "demo:cifar10", "--json"
    )
    summary = json.loads(printed)
    assert code == 0 and summary["fooled"] == summary["transfer"]["fooled"] == 2
    image = np.array(Image.open("run/images/0003-cat.png"))
    drawn = cppn.render(cppn.load("run/genomes/0003-cat.json"), 32, 32)
    assert (drawn[0].permute(1, 2, 0).numpy() == image).all()
    assert command("redraw", "run/genomes/0003-cat.json", "poster.png", "--width", 96)[0] == 0
    assert (np.array(Image.open("poster.png"))[1::3, 1::3] == image).all()
    assert command("redraw", "run/genomes/0003-cat.json", "poster.png")[0] == 2


def test_an_option_of_the_other_encoding_is_refused(command):
    code, _, message = command("fool", "demo:mnist", "--encoding", "cppn", "--mutation-rate", 0.5)
    assert code == 2 and "--mutation-rate does not apply" in message
    assert "--paper does not" in command("fool", "demo:mnist", "--encoding", "shapes", "--paper")[2]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("", "shapes"),
        ("--children 5", "shapes"),
        ("--paper", "direct"),
        ("--least-rate 0", "direct"),
    ],
)
def test_with_no_encoding_named_the_options_choose_it(command, words, name):
    printed = command("fool", "demo:mnist", "--budget", 20, "--json", *words.split())[1]
    assert json.loads(printed)["encoding"] == name


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_encoding
def test_on_a_gpu(encoding):
    model = Linear()
    fooled = ea.fool(model, SHAPE, encoding, 700)
    assert torch.allclose(model(fooled.images / 255).softmax(1).diagonal(), fooled.confidence)
