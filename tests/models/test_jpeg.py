"""With a server that takes only JPEG, a success is the file that was sent."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.testing.toys import SHAPE, Linear, random_images
from tests.servers.home_made import HomeMadeServer, Refuse, pixels

IMAGES = random_images(10)
QUICK = {"rate": 10_000, "protocol": "image"}


def only_jpeg(request):
    if Image.open(io.BytesIO(request.body)).format != "JPEG":
        raise Refuse(415, {"error": "JPEG only"})
    return pixels(request.body)


@pytest.mark.parametrize(
    ("method", "quality", "access"),
    [
        (ea.Linf(12 / 255), None, "scores"),
        (ea.Linf(60 / 255), 95, "scores"),
        (ea.Linf(30 / 255, shrink=True), None, "scores"),
        (ea.L2(0.6), None, "scores"),
        (ea.L2(2, shrink=True), 98, "label"),
    ],
)
def test_the_saved_file_was_confirmed_and_keeps_the_bound(method, quality, access, tmp_path):
    with HomeMadeServer(only_jpeg) as server:
        model = ea.load_model(server.url(), send="jpeg", jpeg_quality=quality, **QUICK)
        result = ea.attack(model, IMAGES, None, method, 80, access=access, out=tmp_path)
        sent = [body for *_, body in server.requests]
        assert ea.replay(result, model).success.all()
    files, won = sorted(tmp_path.glob("adversarial/*.jpg")), result.success
    saved = (
        torch.tensor(np.stack([pixels(file.read_bytes()) for file in files]) * 255).round().byte()
    )
    assert len(files) == won.sum() >= 5 and all(sent.count(f.read_bytes()) >= 2 for f in files)
    for own in (result, ea.load_result(tmp_path)):
        assert torch.equal(own.adversarial[won], saved) and torch.equal(
            own.adversarial[~won], IMAGES[~won]
        )
    distance = method.threat.distance(IMAGES[won], saved).float()
    assert torch.allclose(distance, result.distance[won]) and distance.max() <= method.threat.bound
    assert (Linear().predict(saved) != result.labels[won]).all()


def test_a_bound_that_compression_uses_up_shows_no_robustness():
    with HomeMadeServer(only_jpeg) as server:
        model = ea.load_model(server.url(), jpeg_quality=60, **QUICK)
        result = ea.attack(model, IMAGES[:3], None, ea.Linf(8 / 255), 30)
    assert set(result.status) == {"inconclusive"} and "compressed" in result.summary()["note_codes"]


@pytest.mark.parametrize(
    ("method", "mask"), [(ea.Pixel(), None), (ea.Patch(3), None), (ea.Linf(), "0,0,4,4")]
)
def test_a_threat_that_no_jpeg_can_keep_is_refused(method, mask):
    with HomeMadeServer(only_jpeg) as server, pytest.raises(ea.Unsupported, match="JPEG changes"):
        ea.attack(
            ea.load_model(server.url(), send="jpeg", **QUICK), IMAGES, None, method, mask=mask
        )
    assert not server.requests


def test_fooling_images_are_the_files_too(tmp_path):
    with HomeMadeServer(only_jpeg) as server:
        model = ea.load_model(server.url(), jpeg_quality=80, **QUICK)
        fooled = ea.fool(model, SHAPE, budget=200, classes=[1], out=tmp_path)
    (file,) = tmp_path.glob("images/*.jpg")
    assert file.read_bytes() in [body for *_, body in server.requests]
    assert torch.allclose(Linear()(fooled.images / 255).softmax(1)[:, 1], fooled.confidence)


def test_a_refusal_of_png_points_to_jpeg():
    with HomeMadeServer(only_jpeg) as server, pytest.raises(ea.ModelError, match="--send jpeg"):
        ea.attack(ea.load_model(server.url(), **QUICK), IMAGES)
