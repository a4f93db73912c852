"""A model that answers by name, and was given no list of its classes."""

import pytest
import torch

import evo_attack as ea
from evo_attack.data.pictures import save_png
from evo_attack.oracle.statistics import LEARNING
from evo_attack.testing.toys import SHAPE, Linear, random_images
from tests.servers.home_made import NAMES, HomeMadeServer, Refuse, top_class

IMAGES = random_images(12)
LABELS = Linear().predict(IMAGES)
WORDS = [NAMES[label] for label in LABELS]
METHOD, QUICK = ea.Linf(0.1), {"rate": 10_000, "first_wait": 0.002}


class ByName:
    def __init__(self, write=top_class):
        self.network, self.write = Linear(), write

    def __call__(self, x):
        return list(map(self.write, self.network(x).softmax(1).tolist()))


def true_names(result):
    return [NAMES[at] for at in Linear().predict(result.adversarial)]


def test_class_folders_and_a_server_need_nothing_more(command, tmp_path):
    for place, (image, word) in enumerate(zip(IMAGES, WORDS, strict=True)):
        (folder := tmp_path / "photos" / word.title()).mkdir(parents=True, exist_ok=True)
        save_png(image, folder / f"{place}.png")
    with HomeMadeServer(write=top_class) as server:
        arguments = "linf", server.url(), "photos", "--eps", 0.1, "--budget", 40, "--rate", 9999
        assert command(*arguments, "--out", "run")[0] == 0
        result, sent = ea.load_result("run"), server.answered
        assert result.correct.all() and result.success.sum() > 6
        assert result.overhead == {LEARNING: 12} and result.summary()["total_queries"] == sent
        assert result.table()["predicted_name"] == true_names(result)
        assert result.summary()["classes"] == 4
        assert "classes_learned" in result.summary()["note_codes"]
        assert command(*arguments, "--out", "run")[0] == 0 and server.answered - sent < 20
        assert ea.replay("run", ea.load_model(server.url(), **QUICK)).success.all()
        assert ea.check(ea.load_model(server.url(), **QUICK), "photos").correct == 12


def test_a_class_that_only_a_success_shows_gets_its_name(tmp_path):
    images, model = IMAGES[LABELS == 0], ByName()
    result = ea.attack(model, images, ["ant"] * len(images), METHOD, 60, out=tmp_path)
    assert result.success.any() and result.summary()["total_queries"] == model.network.received
    assert result.overhead == {LEARNING: len(images) + int(result.success.sum())}
    again = ea.attack(model, images, ["ant"] * len(images), METHOD, 60, out=tmp_path)
    for own in (result, again, ea.load_result(tmp_path)):
        assert own.table()["predicted_name"] == true_names(result)


@pytest.mark.parametrize("labels", [None, WORDS])
def test_an_interrupted_run_keeps_its_list(tmp_path, labels):
    def write(probabilities):
        if server.answered == 60 and not server.pages:
            raise Refuse(500, {"error": "down"})
        return top_class(probabilities)

    with HomeMadeServer(write=write) as server:
        model = ea.load_model(server.url(), in_flight=1, **QUICK)
        with pytest.raises(ea.ModelError, match="down"):
            ea.attack(model, IMAGES, labels, METHOD, 40, out=tmp_path)
        server.pages = {"mended": True}
        resumed = ea.attack(model, IMAGES, labels, METHOD, 40, out=tmp_path)
        whole = ea.attack(model, IMAGES, labels, METHOD, 40)
    assert torch.equal(resumed.adversarial, whole.adversarial)
    assert resumed.overhead[LEARNING] == whole.overhead[LEARNING]


@pytest.mark.parametrize("target", ["cat", "random", "all"])
def test_targets_are_real_classes(target):
    model = ByName(lambda p: dict(zip(NAMES, p, strict=True)))
    result = ea.attack(model, IMAGES, WORDS, ea.Linf(0.3), 80, target=target)
    aims = result.table()["target_name"]
    assert set(aims) <= set(NAMES) and result.success.sum() > 4
    assert all(
        a == b for a, b, won in zip(aims, true_names(result), result.success, strict=True) if won
    )


@pytest.mark.parametrize("most", [None, 150])
@pytest.mark.parametrize("labels", [None, WORDS])
def test_a_comparison_counts_the_learning_once(labels, most, tmp_path):
    models = [ByName(), ByName()]
    methods = [ea.PGD(0.1), METHOD, ea.L2(1)]
    study = ea.compare(models, IMAGES, labels, methods, 20, max_queries=most, out=tmp_path)
    received = sum(model.network.received for model in models)
    assert study.summary()["total_queries"] == received <= (most or received)


def test_fooling():
    model = ByName(lambda p: dict(zip(NAMES, p, strict=True)))
    for classes, names in ((None, NAMES), (["dog"], ["dog"])):
        model.network.calls.clear()
        fooled = ea.fool(model, SHAPE, budget=300, classes=classes)
        assert fooled.table()["class_name"] == names
        assert [NAMES[at] for at in Linear().predict(fooled.images)] == names
        assert fooled.summary()["total_queries"] == model.network.received


def test_a_label_beside_a_vector_names_its_class():
    model = ByName(lambda p: top_class(p) | {"probabilities": p})
    result = ea.attack(model, IMAGES, WORDS, budget=1)
    assert result.correct.all() and result.classes.names == tuple(NAMES)


@pytest.mark.parametrize(
    ("model", "labels", "options", "message"),
    [
        (ByName(), LABELS, {}, "given here by number"),
        (ByName(), [word + "s" for word in WORDS], {}, "No answer names the labels"),
        (ByName(), WORDS, {"max_queries": 5}, "no room to learn"),
        (ByName(list), WORDS, {}, "has no class names"),
    ],
)
def test_what_cannot_be_matched_is_refused(model, labels, options, message, tmp_path):
    with pytest.raises(ea.InputError, match=message):
        ea.attack(model, IMAGES, labels, out=tmp_path / "run", **options)
    assert model.network.received <= options.get("max_queries", 13)
    assert not (tmp_path / "run").exists()
