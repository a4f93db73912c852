"""Fooling with less than all the scores, and with more: the gradients."""

import pytest
import torch

import evo_attack as ea
from evo_attack.storage import checkpoints
from evo_attack.testing.toys import SHAPE, Linear


def brightness(x):
    """A hundred classes from dark to light, so that a grey start shows only the middle ones."""
    return -((100 * x.mean((1, 2, 3))[:, None] - torch.arange(100, device=x.device)) ** 2) / 2


def served_top_3(x):
    values, classes = brightness(x).softmax(1).topk(3)
    return x.new_zeros(len(x), 100).scatter(1, classes, values)


@pytest.mark.parametrize(("model", "access"), [(brightness, "top3"), (served_top_3, "scores")])
def test_a_class_that_is_hidden_at_first_is_found(model, access):
    fooled = ea.fool(model, (1, 28, 28), None, 2500, classes=[3, 96], access=access)
    assert fooled.history[0]["most"] < 1e-30
    assert fooled.success.all() and (fooled.confidence > 0.39).all() and fooled.notes == []


def test_a_class_that_was_never_shown_is_not_called_hard():
    fooled = ea.fool(brightness, (1, 28, 28), None, 30, classes=[0, 50], access="top3")
    assert fooled.success.tolist() == [False, True]
    assert fooled.notes[0].code == "hidden"


def test_gradient_ascent_reaches_a_linear_models_optimum():
    model = Linear((1, 8, 8), classes=2)
    lead = (model.weight[1] - model.weight[0]).detach()
    fooled = ea.fool(model, (1, 8, 8), ea.GradientAscent(), 100)
    found = fooled.images.flatten(1) - 127.5
    assert found[1] @ lead == 127.5 * lead.abs().sum() == -found[0] @ lead
    assert fooled.queries == model.received <= 100 and fooled.genomes is None


def test_gradient_ascent_goes_on_from_its_snapshot(tmp_path, monkeypatch):
    def stop(progress):
        if progress.fraction > 0.5:
            raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "INTERVAL", 0)
    arguments = Linear(), SHAPE, ea.GradientAscent(), 40
    with pytest.raises(KeyboardInterrupt):
        ea.fool(*arguments, out=tmp_path, progress=stop)
    assert torch.equal(ea.fool(*arguments, out=tmp_path).images, ea.fool(*arguments).images)


def test_gradient_ascent_says_when_it_has_no_gradients():
    network = Linear()
    rounded = ea.fool(lambda x: network((8 * x).round() / 8), SHAPE, ea.GradientAscent(), 60)
    assert "zero_gradients" in [note.code for note in rounded.notes]
    for model, access in ((lambda x: network(x).detach(), "scores"), (network, "top2")):
        with pytest.raises(ea.Unsupported, match="Gradient ascent needs gradients"):
            ea.fool(model, SHAPE, ea.GradientAscent(), 60, access=access)
