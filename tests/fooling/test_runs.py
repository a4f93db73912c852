"""Several seeds at once: each run is what it would be alone, and every image is counted."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cppn
import evo_attack as ea
from evo_attack.testing.toys import SHAPE, Linear
from tests.servers.fake import FakeServer


def total(runs):
    return sum(fooled.summary()["total_queries"] for fooled in runs)


def assert_as_alone(runs, *arguments, **options):
    for seed, fooled in enumerate(runs):
        alone = ea.fool(Linear(), SHAPE, *arguments, seed=seed, **options)
        assert torch.equal(fooled.images, alone.images) and fooled.history == alone.history


@pytest.mark.parametrize("encoding", [ea.Shapes(), ea.Direct(), ea.CPPN(children=6)], ids=str)
def test_seeds_share_their_batches(encoding):
    model = Linear()
    runs = ea.fool_many(model, SHAPE, encoding, seeds=range(5), budget=200)
    assert total(runs) == model.received and torch.is_grad_enabled()
    assert len(model.calls) < len(runs[0].history) + 15 and model.calls.count(1) >= 5
    assert_as_alone(runs, encoding, 200)


def test_each_run_has_its_own_global_generators():
    def customise(toolbox):
        toolbox.register("mutate", lambda parents: parents + random.randrange(9))

    state = random.getstate()
    runs = ea.fool_many(Linear(), SHAPE, seeds=range(3), budget=80, customise=customise)
    assert random.getstate() == state
    assert_as_alone(runs, None, 80, customise=customise)


class Limited(Linear):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, x):
        scores = super().forward(x)
        if len(x) > 16 or (self.error is KeyboardInterrupt and self.received > 150):
            raise self.error
        return scores


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), ValueError("too many")])
def test_a_shared_batch_that_fails_is_sent_apart(error):
    model = Limited(error)
    runs = ea.fool_many(model, SHAPE, seeds=range(6), budget=100)
    assert total(runs) == model.received < 800
    assert_as_alone(runs, None, 100)


def test_interrupted_runs_all_keep_what_they_paid_for(tmp_path):
    options = {"seeds": range(3), "budget": 100, "batch_size": 16, "out": tmp_path}
    model = Limited(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        ea.fool_many(model, SHAPE, **options)
    model.error = None
    runs = ea.fool_many(model, SHAPE, **options)
    assert total(runs) == model.received < 300 + 3 * 16
    assert_as_alone(runs, None, 100)


def test_a_servers_retries_are_charged_to_the_runs_in_the_request():
    def busy_now_and_then(server, record):
        return (503, {}) if len(server.requests) % 4 == 3 else (200, record)

    with FakeServer(binary=False, tamper=busy_now_and_then) as server:
        model = ea.load_model(server.url(), rate=1000, first_wait=0.001)
        runs = ea.fool_many(model, seeds=range(3), budget=60, max_queries=300)
    assert total(runs) == server.received <= 300 and all(fooled.overhead for fooled in runs)


def test_one_chapter_gives_the_spread_and_every_run_can_be_redrawn(command):
    arguments = ("--encoding", "cppn", "--classes", "cat,ship", "--children", 20, "--budget", 200)
    code, printed, _ = command("fool", "demo:cifar10", *arguments, "--runs", 3, "--out", "run")
    medians = sorted(run.summary()["median_confidence"] for run in ea.load_result("run"))
    page = Path("run/report.html").read_text()
    assert code == 0 and page.count("<h1>") == 1 and "--runs=3" in page
    for text in (printed, page):
        stated = re.search(r"median confidence is (\S+)% \(from (\S+)% to (\S+)%\)", text).groups()
        assert sorted(map(float, stated)) == pytest.approx([100 * m for m in medians], abs=0.06)
    assert command("redraw", "run", "posters", "--width", 96, "--classes", "ship")[0] == 0
    assert len(list(Path("posters").glob("*/*"))) == 3
    poster, image = (
        Image.open(f) for f in ("posters/seed-2/0008-ship.png", "run/seed-2/images/0008-ship.png")
    )
    assert (np.array(poster)[1::3, 1::3] == np.array(image)).all()
    assert "never overwritten" in command("redraw", "run", "posters")[2]
    assert "did not evolve class 0" in command("redraw", "run", "other", "--classes", 0)[2]
    assert command("redraw", "run/seed-0", "one", "--width", 8)[0] == 0
    assert sorted(path.name for path in Path("one").iterdir()) == ["0003-cat.png", "0008-ship.png"]


def test_a_gallery_draws_cppns_afresh(tmp_path, command):
    fooled = ea.fool(Linear(), SHAPE, ea.CPPN(), 300, classes=[1], out=tmp_path / "run")
    gallery = np.array(Image.open(fooled.folder / "gallery.png"))[41 : 41 + 192, 12 : 12 + 192]
    assert (gallery == cppn.render(fooled.genomes, 192, 192)[0].permute(1, 2, 0).numpy()).all()
    ea.fool(Linear(), SHAPE, budget=20, out=tmp_path / "shapes")
    assert "no genomes" in command("redraw", "shapes", "posters")[2]
