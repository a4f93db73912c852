import errno
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import evo_attack as ea
from evo_attack.oracle.statistics import LOST
from evo_attack.storage import checkpoints
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.probes import CAUSE
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results

IMAGES = random_images(12)
ROOT = Path(__file__).parents[2]


class Failing(Linear):
    """Stops the run once, as Ctrl-C or a dying server would, after so many images."""

    def __init__(self, after=None, error=KeyboardInterrupt):
        super().__init__()
        self.after, self.error = after, error

    def forward(self, x):
        scores = super().forward(x)
        if self.after is not None and self.received > self.after:
            self.after = None
            raise self.error
        return scores


@pytest.mark.parametrize(("share", "error"), [(0.2, KeyboardInterrupt), (0.7, ConnectionError)])
@pytest.mark.parametrize(
    "method",
    [ea.Pixel(2), ea.Linf(3 / 255), ea.L2(0.1, "cma"), ea.PGD(1 / 255), ea.UniversalPatch(0.2, 30)],
    ids=str,
)
def test_an_interrupted_attack_goes_on_to_the_same_result(
    tmp_path, monkeypatch, method, share, error
):
    monkeypatch.setattr(checkpoints, "INTERVAL", 0 if method.needs_gradients else 0.02)
    monkeypatch.setattr("evo_attack.api.folders.write_report", lambda run: None)
    reference = Failing()
    unbroken = ea.attack(reference, IMAGES, None, method, 80, unit_size=5, out=tmp_path / "a")
    model = Failing(share * reference.received, error)
    with pytest.raises((KeyboardInterrupt, ea.ModelError)):
        ea.attack(model, IMAGES, None, method, 80, unit_size=5, out=tmp_path / "b")
    last_call, stopped_at = model.calls[-1], model.received
    resumed = ea.attack(model, IMAGES, None, method, 80, unit_size=5, out=tmp_path / "b")
    assert same_results(resumed, unbroken)
    assert resumed.queries.sum() + sum(resumed.overhead.values()) == model.received
    if not method.needs_gradients:
        assert resumed.overhead[LOST] == last_call
    elif isinstance(method, ea.PGD):  # the unit under way starts again, and no other
        finished = itertools.accumulate(int(unit.sum()) for unit in unbroken.queries.split(5))
        assert resumed.overhead[LOST] == stopped_at - max(
            n for n in (0, *finished) if n < stopped_at
        )
    else:  # training goes on from its last step
        assert last_call <= resumed.overhead[LOST] <= method.images_per_step + len(IMAGES) // 2
    assert 1 <= resumed.overhead[CAUSE] <= 25
    for name in (
        "results.csv",
        *(f"adversarial/{p.name}" for p in tmp_path.glob("?/adversarial/*")),
    ):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize("interval", [0, 0.01, 99])
@pytest.mark.parametrize("encoding", [ea.Shapes(), ea.Direct(), ea.CPPN(children=9)], ids=str)
def test_an_interrupted_fooling_run_goes_on_to_the_same_result(
    tmp_path, monkeypatch, encoding, interval
):
    monkeypatch.setattr(checkpoints, "INTERVAL", interval)
    model, unbroken = Failing(170), ea.fool(Linear(), SHAPE, encoding, 300)
    with pytest.raises(KeyboardInterrupt):
        ea.fool(model, SHAPE, encoding, 300, out=tmp_path)
    lost = model.calls[-1]
    checks = 0
    for _ in range(2):  # a finished run is only read
        resumed = ea.fool(model, SHAPE, encoding, 300, out=tmp_path)
        assert torch.equal(resumed.images, unbroken.images) and resumed.history == unbroken.history
        assert 1 < resumed.overhead[CAUSE] - checks <= 9
        checks = resumed.overhead[CAUSE]
        assert resumed.overhead == {LOST: lost, CAUSE: checks}
        assert resumed.queries + lost + checks == model.received


def test_a_comparison_resumes_and_a_finished_one_asks_only_about_its_probes(tmp_path):
    model, methods = Failing(200), [ea.FGSM(), ea.Pixel(), ea.Linf()]
    with pytest.raises(KeyboardInterrupt):
        ea.compare(model, IMAGES, None, methods, 60, out=tmp_path)
    resumed, received = ea.compare(model, IMAGES, None, methods, 60, out=tmp_path), model.received
    for other in (
        ea.compare(model, IMAGES, None, methods, 60, out=tmp_path),
        ea.compare(Failing(), IMAGES, None, methods, 60),
    ):
        assert other.summary()["worst_case"] == resumed.summary()["worst_case"]
    assert received < model.received <= received + 3 * 17


def test_changed_inputs_are_refused_by_name(tmp_path):
    ea.attack(Linear(), IMAGES, budget=9, out=tmp_path)
    before, changed = (tmp_path / "results.csv").read_bytes(), IMAGES.clone()
    changed[7, 1, 2, 3] ^= 1
    for model, images, budget, message in (
        (Linear(), IMAGES, 8, "budget was 9 and is now 8"),
        (Linear(), changed, 9, "images pixels checksum"),
        (Linear(seed=1), IMAGES, 9, "model weights checksum"),
    ):
        with pytest.raises(ea.InputError, match=message):
            ea.attack(model, images, budget=budget, out=tmp_path)
    assert (tmp_path / "results.csv").read_bytes() == before
    assert RunFolder(tmp_path).record()["state"] == "finished"


def test_a_run_is_not_finished_with_other_operators(tmp_path):
    ea.attack(Linear(), random_images(), budget=5, out=tmp_path)
    with pytest.raises(ea.InputError, match="customise was None"):
        ea.attack(Linear(), random_images(), budget=5, out=tmp_path, customise=print)


def test_an_edited_function_is_refused_and_a_random_one_is_not(tmp_path):
    network = Linear()
    ea.attack(lambda x: network(x), IMAGES, budget=9, out=tmp_path / "a")
    with pytest.raises(ea.InputError, match="model has changed"):
        ea.attack(lambda x: network(1 - x), IMAGES, budget=9, out=tmp_path / "a")
    for seed in range(9):
        torch.manual_seed(seed)
        noisy = ea.attack(lambda x: torch.randn(len(x), 3), IMAGES, budget=9, out=tmp_path / "b")
    assert set(noisy.overhead) == {CAUSE}


def test_a_table_that_the_user_has_edited_is_left_alone(tmp_path):
    ea.attack(Linear(), IMAGES, budget=9, out=tmp_path)
    edited = (tmp_path / "results.csv").read_bytes() + b"my notes"
    (tmp_path / "results.csv").write_bytes(edited)
    with pytest.raises(ea.InputError, match="edited"):
        ea.attack(Linear(), IMAGES, budget=9, out=tmp_path)
    assert (tmp_path / "results.csv").read_bytes() == edited


def test_a_second_run_on_the_same_folder_is_refused(tmp_path):
    def intrude(_):
        with pytest.raises(ea.InputError, match="Another run"):
            ea.attack(Linear(), IMAGES, budget=4, out=tmp_path)

    assert len(ea.attack(Linear(), IMAGES, budget=4, out=tmp_path, progress=intrude).history) > 0


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def fills_up(descriptor):
        if (tmp_path / "checkpoint/unit-0.safetensors").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(ea.InputError, match="No space left"):
        patched.setattr(os, "fsync", fills_up)
        ea.attack(Linear(), IMAGES, budget=30, unit_size=4, out=tmp_path)
    resumed = ea.attack(Linear(), IMAGES, budget=30, unit_size=4, out=tmp_path)
    assert same_results(resumed, ea.attack(Linear(), IMAGES, budget=30, unit_size=4))
    assert resumed.overhead[LOST] == resumed.queries[4:8].sum()


SLOW_MODEL = """
import time
from evo_attack.storage import checkpoints
from evo_attack.testing.toys import Linear

checkpoints.INTERVAL = 0.05

class Slow(Linear):
    def forward(self, x):
        with open("received", "ab") as log:
            log.write(bytes(len(x)))
        time.sleep(0.01)
        return super().forward(x)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ("linf", "slow.py:Slow", "images.npz", "--eps", "1/255", "--budget", 120, "--unit-size", 5),
        ("fool", "slow.py:Slow", "--budget", 1300),
    ],
    ids=["attack", "fooling"],
)
def test_a_killed_process_resumes(command, monkeypatch, arguments):
    monkeypatch.setattr(checkpoints, "INTERVAL", 25)  # restored after the model file has set it
    Path("slow.py").write_text(SLOW_MODEL)
    np.savez("images.npz", images=IMAGES)
    arguments, log, luck = (
        [*map(str, arguments), "--shape=3x8x8", "--json"],
        Path("received"),
        random.Random(0),
    )
    log.touch()
    for stop in (signal.SIGTERM, signal.SIGKILL):
        moment = log.stat().st_size + luck.randrange(100, 300)
        process = subprocess.Popen(
            [sys.executable, "-m", "evo_attack", *arguments, "--out=killed"],
            env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=subprocess.PIPE, text=True,
        )  # fmt: skip
        while log.stat().st_size < moment and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(stop)
        message = process.communicate()[1]
        assert (
            process.returncode == -9
            if stop == signal.SIGKILL
            else "same command with --out" in message
        )
    resumed = json.loads(command(*arguments, "--out=killed")[1])
    # A kill may fall between counting a batch and sending it.
    assert (
        0 <= resumed["queries"] + sum(resumed["overhead"].values()) - log.stat().st_size <= 3 * 16
    )
    assert resumed["overhead"][LOST] < 150
    command(*arguments, "--out=unbroken")
    assert Path("killed/results.csv").read_text() == Path("unbroken/results.csv").read_text()


@pytest.mark.parametrize("kind", ["attack", "fooling", "training"])
def test_folders_of_format_1_keep_opening(tmp_path, kind):
    folder = shutil.copytree(Path(__file__).parent / "format-1" / kind, tmp_path / kind)
    assert "To repeat this run" in ea.write_report(folder).read_text()
    if kind == "training":
        assert ea.check(folder).classes == 2
    else:
        assert ea.replay(folder, Linear()).success.all()
    if kind == "attack":
        model = Linear()
        result = ea.attack(model, IMAGES[:3], None, ea.Pixel(3), 30, device="cpu", out=folder)
        assert model.received <= 1 and result.success.any()
        assert torch.equal(model.predict(result.adversarial), result.predicted)
