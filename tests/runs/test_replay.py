import pytest
import torch

import evo_attack as ea
from evo_attack.testing.toys import SHAPE, Linear, random_images


@pytest.fixture(params=[None, "random"])
def result(request, tmp_path):
    model = ea.load_model(Linear(), class_names=list("abcd"))
    images = random_images(30)
    return ea.attack(model, images, None, ea.Pixel(4), 200, target=request.param, out=tmp_path)


def test_every_success_still_fools_the_same_model(result):
    summary = ea.replay(result, Linear()).summary()
    assert summary["fooled"] == summary["eligible"] == result.success.sum() > 10


def test_images_that_the_second_model_gets_wrong_anyway_are_left_out(result):
    other, images = Linear(seed=1), random_images(30)
    replayed = ea.replay(result.folder, other)
    assert torch.equal(replayed.eligible, (other.predict(images) == result.labels)[result.success])
    assert torch.equal(replayed.predicted, other.predict(result.adversarial[result.success]))


def test_classes_are_matched_by_name(result):
    network = Linear()
    reordered = ea.load_model(lambda x: network(x).flip(1), class_names=list("dcba"))
    assert ea.replay(result, reordered).success.all()
    with pytest.raises(ea.InputError, match="4 classes"):
        ea.replay(result, Linear(classes=5))


def test_jpeg_undoes_some_successes(result):
    assert ea.replay(result, Linear(), jpeg=10).success.sum() < result.success.sum()


def test_fooling_images_transfer_only_to_a_model_that_agrees(tmp_path):
    network = Linear()
    fooled = ea.fool(network, SHAPE, budget=600, out=tmp_path)
    assert ea.replay(fooled, network).success.tolist() == [True] * 4
    assert ea.replay(fooled, lambda x: network(x).roll(1, 1)).success.tolist() == [False] * 4
