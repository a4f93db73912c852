"""`check` names the mistake, and the command that it prints puts it right."""

import io
import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.data.pictures import save_png
from evo_attack.testing.toys import random_images
from tests.servers.home_made import HomeMadeServer, fields_of, top_class

CIFAR, MNIST = (ea.load_model(f"demo:{name}") for name in ("cifar10", "mnist"))
MEAN, STD = (torch.tensor(v).view(3, 1, 1) for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def on_cifar(undo):
    return lambda x: CIFAR.network(undo(x.cpu()))


def test_a_sound_model(command):
    code, printed, _ = command("check", "demo:mnist", "demo:mnist", "--json")
    found = json.loads(printed)
    assert (code, found["outputs"], found["classes"], found["queries"]) == (0, "logits", 10, 64)
    assert found["correct"] > 29 and found["repeats"]
    assert found["command"] == "evo-attack linf demo:mnist demo:mnist"
    assert "Nothing seems" in command("check", "demo:mnist")[1]


def test_a_sound_model_that_makes_mistakes_is_left_as_it_is():
    found = ea.check("demo:cifar10", "demo:cifar10")
    assert found.correct < 30 and len(found.tried) > 5 and not (found.findings or found.better)


@pytest.mark.parametrize(
    ("undo", "better"),
    [
        (lambda x: x / 255, {"input_range": (0, 255)}),
        (lambda x: x / 2 + 0.5, {"input_range": (-1, 1)}),
        (lambda x: x.flip(1), {"channel_order": "bgr"}),
        (lambda x: x.flip(1) / 255, {"input_range": (0, 255), "channel_order": "bgr"}),
    ],
)
def test_the_setting_that_does_best(undo, better):
    network, sent = on_cifar(undo), []
    found = ea.check(lambda x: sent.append(len(x)) or network(x), "demo:cifar10", device="cpu")
    assert found.better == better and found.queries == sum(sent) <= 600
    assert all(f"--{name.replace('_', '-')}=" in found.command for name in better)


def test_a_missing_normalisation():
    found = ea.check(on_cifar(lambda x: x * STD + MEAN), "demo:cifar10", device="cpu")
    assert found.better["std"] == pytest.approx(STD.flatten().tolist(), abs=0.04)


@pytest.mark.parametrize(
    ("wrap", "finding"),
    [
        (lambda net: lambda x: net(x).roll(1, 1), "counts from 1"),
        (lambda net: lambda x: net(x).flip(1), "another class order"),
        (lambda net: lambda x: net(1 - x), "--input-range=1,0"),
        (
            lambda net: lambda x: net(x) + torch.randn(len(x), 10, device=x.device),
            "different answers",
        ),
    ],
)
def test_the_likely_cause(wrap, finding):
    assert finding in ea.check(wrap(MNIST.network), "demo:mnist").findings[0]


def test_the_printed_command_puts_the_class_order_right(command, tmp_path):
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    for place, (image, label) in enumerate(
        zip(*ea.load_images("demo:mnist", limit=40), strict=True)
    ):
        (folder := tmp_path / "digits" / names[label]).mkdir(parents=True, exist_ok=True)
        save_png(image, folder / f"{place}.png")
    code, printed, _ = command(
        "check", "demo:mnist", "digits", "--class-names", ",".join(sorted(names))
    )
    words = shlex.split(printed.partition("To attack it: ")[2])
    assert code == 1 and words[-1] == "--class-names=" + ",".join(names)
    assert json.loads(command(*words[1:], "--budget", 1, "--json")[1])["clean_accuracy"] > 0.9


def test_a_verdict_on_files_of_their_own_size_points_to_check():
    images, methods = random_images(4), [ea.Linf(1 / 255)]
    with HomeMadeServer() as server:
        for shape in (None, (3, 8, 8)):
            study = ea.compare(
                ea.load_model(server.url(), shape=shape, rate=9999), images, None, methods, 40
            )
            for notes in (study.findings, study.trials[0].result.notes):
                assert ("may_resize" in [note.code for note in notes]) == (shape is None)


def test_a_server_shows_one_request_and_its_reply(command, tmp_path):
    save_png(random_images(1)[0], tmp_path / "one.png")
    with HomeMadeServer(write=top_class) as server:
        code, printed, _ = command("check", server.url() + "?key=secret-word", "one.png")
    assert code == 0 and "Request: POST /predict" in printed and 'name="file"' in printed
    assert 'Reply: {"class": "' in printed and "secret" not in printed


@pytest.mark.parametrize(
    ("side", "method", "sent"),
    [(36, "BILINEAR", 32), (36, "BICUBIC", 100), (32, "LANCZOS", 64), (32, "BILINEAR", 32)],
)
def test_the_size_to_which_a_server_resizes(side, method, sent):
    def read(request):
        picture = Image.open(io.BytesIO(fields_of(request)["file"]))
        picture, edge = picture.resize((side, side), Image.Resampling[method]), side // 2 - 16
        return np.array(picture)[edge : edge + 32, edge : edge + 32].transpose(2, 0, 1) / 255

    with HomeMadeServer(read, model=CIFAR.network) as server:
        model = ea.load_model(server.url(), shape=(3, sent, sent), rate=10_000)
        found = ea.check(model, "demo:cifar10", "predicted")
    assert found.better == ({} if side == sent else {"shape": f"3x{side}x{side}"})
    assert f"--shape=3x{side}x{side}" in found.command or side == sent
    assert found.queries == len(server.requests) <= 320
