"""Whatever form an answer has, it is read as the model meant it or refused."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import evo_attack as ea
from evo_attack.data.classes import OTHER_CLASS
from evo_attack.testing.toys import Linear, random_images, same_results
from tests.servers.home_made import NAMES, HomeMadeServer, top_class

IMAGES = random_images(9)
TRUTH = Linear()(IMAGES / 255).detach().softmax(1)
QUICK = {"rate": 10_000, "first_wait": 0.002}


def top(p, count=4):
    return [(NAMES[at], p[at]) for at in np.argsort(p)[::-1][:count]]


def best(p):
    return int(np.argmax(p))


def objects(p, label="label", score="score", count=3, scale=1):
    return [{label: name, score: scale * value} for name, value in top(p, count)]


ALL, THREE, ONE, LABEL = 4, 3, 1, 0
FORMS = {
    "a bare vector": (list, ALL),
    "a vector in a list": (lambda p: [p], ALL),
    "a bare name": (lambda p: top(p)[0][0], LABEL),
    "a bare number": (best, LABEL),
    "names, best first": (lambda p: [name for name, _ in top(p, 3)], LABEL),
    "a prediction": (lambda p: {"prediction": top(p)[0][0], "latency_ms": 1.5}, LABEL),
    "class and confidence": (top_class, ONE),
    "a number and confidence": (lambda p: {"class_id": best(p), "probability": max(p)}, ONE),
    "a pair": (lambda p: top(p)[0], ONE),
    "a pair with a number": (lambda p: (best(p), max(p)), ONE),
    "predictions": (lambda p: {"success": True, "predictions": objects(p)}, THREE),
    "labels and confidences": (lambda p: objects(p, "label", "confidence"), THREE),
    "Azure's tags": (
        lambda p: {"id": "7", "predictions": objects(p, "tagName", "probability")},
        THREE,
    ),
    "pairs": (lambda p: top(p, 3), THREE),
    "Keras's triples": (lambda p: [("n01", *pair) for pair in top(p, 3)], THREE),
    "a mapping": (lambda p: dict(top(p)), ALL),
    "a mapping of the top": (lambda p: dict(top(p, 3)), THREE),
    "a mapping by number": (lambda p: {str(at): p[at] for at in (2, 0, 3, 1)}, ALL),
    "a frame's row": (lambda p: dict(top(p)) | {"label": top(p)[0][0]}, ALL),
    "two lists": (lambda p: dict(zip(("labels", "scores"), zip(*top(p, 3)))), THREE),  # noqa: B905
    "all classes beside": (lambda p: {"classes": NAMES[::-1], "probabilities": p[::-1]}, ALL),
    "a label beside a vector": (lambda p: top_class(p) | {"probabilities": p}, ALL),
    "a label beside a mapping": (lambda p: top_class(p) | {"all": dict(top(p))}, ALL),
    "a box beside": (
        lambda p: top_class(p) | {"box": [1, 2, 3, 4], "timing": {"a": 0.1, "b": 2.0}},
        ONE,
    ),
    "Gradio": (
        lambda p: {
            "data": [{"label": top(p)[0][0], "confidences": objects(p, score="confidence")}],
            "duration": 0.1,
        },
        THREE,
    ),
    "other things beside": (
        lambda p: {
            "count": 3,
            "predictions": objects(p),
            "image": {"width": 8, "channels": 3, "mean": 0.5},
        },
        THREE,
    ),
    "nested": (lambda p: {"status": 200, "a": {"b": [{"c": p}]}}, ALL),
    "percentages": (lambda p: [100 * value for value in p], ALL),
    "a mapping of percentages": (lambda p: {name: 100 * value for name, value in top(p)}, ALL),
    "a confidence in percent": (
        lambda p: objects(p, score="confidence", count=1, scale=100)[0],
        ONE,
    ),
    "percent signs": (lambda p: {name: f"{100 * value:.5f}%" for name, value in top(p, 3)}, THREE),
    "numbers as text": (lambda p: {"label": top(p)[0][0], "score": f"{max(p):.7f}"}, ONE),
    "JSON within JSON": (lambda p: json.dumps(objects(p)), THREE),
}


def expected(shown):
    kept = TRUTH.topk(max(shown, 1)).values[:, -1:] <= TRUTH
    return kept * (TRUTH if shown else 1.0)


def function_of(write):
    return lambda x: [write(row) for row in Linear()(x).detach().softmax(1).tolist()]


@pytest.mark.parametrize("form", FORMS)
def test_a_servers_reply(form):
    write, shown = FORMS[form]
    with HomeMadeServer(write=write) as server:
        scores = ea.load_model(server.url(), class_names=NAMES, **QUICK)(IMAGES)
    assert torch.allclose(scores, expected(shown), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("form", FORMS)
def test_a_functions_answer_at_any_batch_size(form, count):
    write, shown = FORMS[form]
    scores = ea.load_model(function_of(write), class_names=NAMES)(IMAGES[:count])
    assert torch.allclose(scores.float(), expected(shown)[:count], atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_the_classes_need_no_list(form):
    write, _ = FORMS[form]
    with HomeMadeServer(write=write) as server:
        result = ea.attack(ea.load_model(server.url(), **QUICK), IMAGES[:4], None, ea.Linf(0.2), 30)
    truly = Linear().predict(result.adversarial).tolist()
    assert result.success.any() and result.summary()["total_queries"] == server.answered
    assert torch.equal(result.success, torch.tensor(truly) != TRUTH[:4].argmax(1))
    assert result.table()["predicted_name"] in ([NAMES[at] for at in truly], list(map(str, truly)))


def named(p):
    return np.array(NAMES)[p.argmax(1)]


BATCHES = {
    "names": (named, LABEL),
    "names as bytes": (lambda p: named(p).astype(bytes), LABEL),
    "label and confidence": (lambda p: {"label": p.argmax(1), "confidence": p.amax(1)}, ONE),
    "name and confidence": (
        lambda p: {"label": named(p), "confidence": p.amax(1, True).numpy()},
        ONE,
    ),
    "torch.max": (lambda p: p.max(1), ONE),
    "torch.topk": (lambda p: p.topk(3), THREE),
    "a tuple of labels and scores": (lambda p: (named(p), p.amax(1)), ONE),
    "a top k in columns": (lambda p: {"classes": p.topk(3)[1], "scores": p.topk(3)[0]}, THREE),
    "a label beside a table": (lambda p: {"label": named(p), "probabilities": p.numpy()}, ALL),
    "a number beside mappings": (
        lambda p: {
            "label": p.argmax(1).numpy(),
            "probabilities": [dict(enumerate(r)) for r in p.tolist()],
        },
        ALL,
    ),
    "a frame": (lambda p: pd.DataFrame(p.flip(1).numpy(), columns=NAMES[::-1]), ALL),
    "a column per class": (lambda p: dict(zip(NAMES[::-1], p.flip(1).T, strict=True)), ALL),
    "classes once": (lambda p: {"classes": NAMES[::-1], "scores": p.flip(1).tolist()}, ALL),
    "percentages": (lambda p: 100 * p, ALL),
}


@pytest.mark.parametrize("form", BATCHES)
def test_an_answer_for_the_whole_batch(form):
    write, shown = BATCHES[form]
    model = ea.load_model(lambda x: write(Linear()(x).detach().softmax(1)), class_names=NAMES)
    for size in (1, 3, 4, 8):
        result = ea.attack(model, IMAGES, budget=1, batch_size=size)
        assert torch.equal(result.labels, TRUTH.argmax(1))
        assert shown == LABEL or torch.allclose(result.clean_confidence, TRUTH.amax(1))
    assert torch.allclose(model(IMAGES).float(), expected(shown), atol=1e-6)


@pytest.mark.parametrize(
    ("write", "message", "options", "shown"),
    [
        (
            lambda p: objects(p, score="certainty"),
            "no score",
            {"reply_labels": "[*].label", "reply_scores": "[*].certainty"},
            THREE,
        ),
        (
            lambda p: objects(p, score="how_sure")[0],
            "`how_sure` may or may not",
            {"reply_labels": "label"},
            LABEL,
        ),
        (
            lambda p: {"one": p, "other": p[::-1]},
            "could be in `one` and `other`",
            {"reply_scores": "one"},
            ALL,
        ),
        (
            lambda p: top_class(p) | {"probs": np.roll(p, 1).tolist()},
            "do not agree",
            {"reply_labels": "class", "reply_scores": "confidence"},
            ONE,
        ),
        (
            lambda p: {"verdict": top(p)[0][0]},
            '"verdict": ".*--reply-labels',
            {"reply_labels": "verdict"},
            LABEL,
        ),
        (
            lambda p: objects(p, count=1, scale=100),
            "percentages or to logits",
            {"outputs": "percentages"},
            ONE,
        ),
        (lambda p: np.argsort(p)[::-1][:3].tolist(), "whole numbers", {"outputs": "labels"}, LABEL),
    ],
)
def test_what_is_unclear_is_refused_with_the_option_that_settles_it(write, message, options, shown):
    with HomeMadeServer(write=write) as server:
        with pytest.raises(ea.InputError, match=message):
            ea.load_model(server.url(), class_names=NAMES)(IMAGES[:1])
        scores = ea.load_model(server.url(), class_names=NAMES, **options, **QUICK)(IMAGES)
    assert torch.allclose(scores, expected(shown), atol=1e-6)


@pytest.mark.parametrize(
    "write",
    [
        lambda p: {"animal": named(p), "confidence": p.amax(1).numpy()},
        lambda p: {"animal": named(p), "certainty": p.amax(1).numpy()},
        lambda p: {"digit": p.argmax(1), "scores": p.amax(1)},
        lambda p: {"OUTPUT0": p.argmax(1).numpy(), "OUTPUT1": p.amax(1).numpy()},
        lambda p: {"is_ant": p.argmax(1) == 0, "confidence": p.amax(1)},
    ],
)
@pytest.mark.parametrize("names", [None, NAMES])
@pytest.mark.parametrize("first", range(3))
def test_a_label_and_its_score_under_unknown_keys_are_not_two_classes(write, names, first):
    model = ea.load_model(lambda x: write(Linear()(x).detach().softmax(1)), class_names=names)
    with pytest.raises(ea.InputError, match="output.key"):
        ea.attack(model, IMAGES[first:], budget=1)


@pytest.mark.parametrize("pack", [lambda *parts: parts, lambda a, b: {"logits": a, "maps": b}])
@pytest.mark.parametrize("method", [ea.PGD(0.1), ea.Linf(0.1)])
def test_a_list_of_feature_maps_beside_the_scores(pack, method):
    def model(x):
        return pack(Linear()(x), [x * 2, x[:, :, ::2]])

    assert same_results(*(ea.attack(own, IMAGES, None, method, 30) for own in (model, Linear())))


def test_an_unlisted_class_is_not_lost_for_having_a_fields_name():
    model = ea.load_model(lambda x: [{"ant": 0.25, "file": 0.75}], class_names=["ant", OTHER_CLASS])
    assert model(IMAGES[:1]).tolist() == [[0.25, 0.75]]


def test_a_top_k_of_class_numbers_is_not_taken_for_scores():
    def model(x):
        return Linear()(x).topk(3).indices

    with pytest.raises(ea.InputError, match="whole numbers.*labels"):
        ea.attack(model, IMAGES, budget=1)
    result = ea.attack(ea.load_model(model, outputs="labels"), IMAGES, TRUTH.argmax(1), budget=1)
    assert result.correct.all()


def test_one_answer_for_a_whole_batch_is_refused():
    model = ea.load_model(lambda x: {"scores": [0.1, 0.2, 0.3, 0.4]})
    for size in (4, 8):
        with pytest.raises(ea.ModelError, match="one row of scores per image"):
            ea.attack(model, IMAGES, budget=1, batch_size=size)


def test_the_logits_of_a_few_classes():
    def model(x):
        return [objects(row, score="logit") for row in Linear()(x).tolist()]

    served, whole = (
        ea.attack(m, IMAGES, None, ea.Linf(0.1), 40)
        for m in (ea.load_model(model, class_names=NAMES), Linear())
    )
    assert served.success.sum() >= whole.success.sum() > 5
    assert torch.equal(served.predicted, Linear().predict(served.adversarial))


@pytest.mark.parametrize("names", [NAMES[:2], None])
def test_a_binary_model_that_always_scores_its_second_class(names):
    network = Linear(classes=2)

    def model(x):
        return [{"label": NAMES[p > 0.5], "score": p} for p in network(x).softmax(1)[:, 1].tolist()]

    result = ea.attack(ea.load_model(model, class_names=names), IMAGES, budget=1)
    assert torch.allclose(result.clean_confidence, network(IMAGES / 255).softmax(1).amax(1))


def test_a_multi_label_reply_by_name():
    def model(x):
        return [dict(top(row)) for row in Linear()(x).sigmoid().tolist()]

    results = (
        ea.attack(
            ea.load_model(m, class_names=NAMES), IMAGES, None, ea.Linf(), 40, criterion="label:cat"
        )
        for m in (model, lambda x: Linear()(x).sigmoid())
    )
    assert same_results(*results)


def test_names_that_differ_only_in_case():
    names = ["Cardigan, Cardigan Welsh corgi", "cardigan", "crane", "crane"]
    model = ea.load_model(Linear(), class_names=names)
    assert model.classes.indices(["cardigan", "Cardigan", "cardigan_welsh_corgi"], "") == [1, 0, 0]
    for unclear in ("CARDIGAN", "crane"):
        with pytest.raises(ea.InputError, match="names classes"):
            model.classes.indices([unclear], "")


def test_a_name_that_repeats_is_resolved_by_its_number_or_named():
    names, labels = ["Cardigan", "cardigan", "crane", "crane"], TRUTH.argmax(1)

    def model(write):
        return ea.load_model(function_of(write), class_names=names)

    numbered = model(lambda p: {"label": names[best(p)], "class_id": best(p)})
    assert ea.attack(numbered, IMAGES, labels, budget=1).correct.all() and 3 in labels
    with pytest.raises(ea.InputError, match="2 and 3 are both called 'crane'"):
        ea.attack(model(lambda p: names[best(p)]), IMAGES, labels, budget=1)
    assert ea.attack(
        model(lambda p: names[best(p)]), IMAGES, labels.clamp(max=2), budget=1
    ).correct.all()
