import logging
import os
import signal
import time
from functools import partial
from itertools import pairwise

import pytest
import torch
from distributed import Client, LocalCluster

import evo_attack as ea
from evo_attack.oracle.statistics import LOST, UNUSED
from evo_attack.storage import checkpoints
from evo_attack.testing.toys import SHAPE, Linear, random_images, same_results
from tests.servers.fake import FakeServer

IMAGES = random_images(20)
LOCAL = {
    "threads_per_worker": 1,
    "processes": True,
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    "silence_logs": logging.CRITICAL,
}


@pytest.fixture(scope="module")
def scheduler():
    with LocalCluster(n_workers=2, **LOCAL) as cluster:
        yield cluster.scheduler_address


def attack(model, **options):
    return ea.attack(model, IMAGES, None, ea.Pixel(2), 40, unit_size=3, **options)


def test_workers_give_the_results_of_one_process(scheduler, tmp_path):
    assert same_results(attack(Linear(), scheduler=scheduler, out=tmp_path), attack(Linear()))
    alone = [ea.fool(Linear(), SHAPE, budget=99, seed=seed).images for seed in range(3)]
    spread = ea.fool_many(Linear(), SHAPE, seeds=range(3), budget=99, scheduler=scheduler)
    assert all(torch.equal(run.images, images) for run, images in zip(spread, alone, strict=True))


def test_workers_get_the_surrogates_by_spec_or_as_they_are(scheduler):
    options = {"surrogate": ["demo:cifar10", Linear(seed=1)], "surrogate_passes": 1}
    here, there = (attack(Linear(), scheduler=where, **options) for where in (None, scheduler))
    assert same_results(here, there) and here.surrogate_passes == there.surrogate_passes > 0


def test_workers_get_a_trained_models_new_weights(scheduler):
    method = ea.Training("plain", epochs=1, judging_steps=1, final_images=0)
    model = ea.train("demo:mnist", "demo:mnist", None, method).model
    here, there = (
        ea.attack(model, "demo:mnist", budget=1, scheduler=address) for address in (None, scheduler)
    )
    assert torch.allclose(here.clean_confidence, there.clean_confidence, atol=1e-4)


def test_workers_refuse_a_spec_whose_weights_were_changed_after_loading(scheduler):
    model = ea.load_model("demo:mnist")
    ea.attack(model, "demo:mnist", budget=1, scheduler=scheduler)
    model.network[-1].weight.data.neg_()
    with pytest.raises(ea.InputError, match="other weights on a worker"):
        ea.attack(model, "demo:mnist", budget=1, scheduler=scheduler)
    assert not ea.attack(model.network, "demo:mnist", budget=1, scheduler=scheduler).correct.any()


def test_a_served_model_keeps_its_spec_under_another_name(scheduler):
    with FakeServer() as server:
        models, methods = {"live": server.url()}, [ea.Pixel(2)]
        comparison = ea.compare(models, IMAGES, None, methods, 40, unit_size=3, scheduler=scheduler)
    assert same_results(comparison.trials[0].result, attack(Linear()))


def test_each_worker_loads_the_model_once(scheduler, tmp_path):
    log = tmp_path / "loads"
    (tmp_path / "net.py").write_text(
        "import os\nfrom evo_attack.testing.toys import Linear\nprint(os.getpid(), "
        f"file=open({str(log)!r}, 'a'), flush=True)"
    )
    attack(f"{tmp_path}/net.py:Linear", scheduler=scheduler)
    loads = log.read_text().split()
    assert len(loads) == len(set(loads)) == 3


@pytest.mark.parametrize("most", [100, 10_000])
def test_the_rate_and_max_queries_hold_across_workers(scheduler, most):
    with FakeServer() as server:
        result = attack(ea.load_model(server.url(), rate=60), scheduler=scheduler, max_queries=most)
    assert same_results(result, attack(Linear(), max_queries=most)) and server.received <= most
    times = sorted(request[0] for request in server.requests)
    assert all(later - earlier > 0.15 for earlier, later in pairwise(times[::25]))


@pytest.mark.parametrize("kind", ["attack", "fool"])
def test_an_interrupted_job_repeats_only_what_a_worker_had_not_sent(scheduler, tmp_path, kind):
    network, out, hold = Linear(), tmp_path / "run", tmp_path / "hold"
    hold.touch()

    def stalls(x):
        checkpoints.INTERVAL = 0
        if network.received > 200 and hold.exists():
            hold.write_text("stalled")
            while hold.exists():
                time.sleep(0.05)
        return network(x)

    def interrupt(_):
        if hold.read_text():
            raise KeyboardInterrupt

    def run(model, **options):
        if kind == "fool":
            return ea.fool(model, SHAPE, budget=400, **options)
        return ea.attack(model, IMAGES, None, ea.Pixel(1), 40, **options)

    with pytest.raises(KeyboardInterrupt):
        run(stalls, scheduler=scheduler, out=out, progress=interrupt)
    hold.unlink()
    resumed, unbroken = run(stalls, scheduler=scheduler, out=out), run(Linear())
    assert torch.equal(resumed.confidence, unbroken.confidence)
    assert 0 < resumed.overhead[LOST] <= len(IMAGES)
    if kind == "attack":  # the answers have come back, and a top-up takes them out again
        larger, at_once = (
            ea.attack(model, IMAGES, None, ea.Pixel(1), 80, **options)
            for model, options in ((stalls, {"scheduler": scheduler, "out": out}), (Linear(), {}))
        )
        assert same_results(larger, at_once) and larger.overhead[UNUSED] <= len(IMAGES) + 2
    else:
        assert not list(out.glob("checkpoint/*answers*"))


def test_answers_from_before_the_model_failed_are_not_paid_for_again(scheduler, tmp_path):
    network, broken = Linear(), tmp_path / "broken"
    broken.touch()

    def fails(x):
        checkpoints.INTERVAL = 25
        assert network.received < 200 or not broken.exists()
        return network(x)

    run = partial(ea.attack, fails, IMAGES, None, ea.Pixel(1), 40, out=tmp_path / "run")
    with pytest.raises(ea.ModelError):
        run(scheduler=scheduler)
    broken.unlink()
    resumed = run(scheduler=scheduler)
    assert same_results(resumed, ea.attack(Linear(), IMAGES, None, ea.Pixel(1), 40))
    assert resumed.overhead[LOST] <= len(IMAGES)


def test_a_killed_worker_changes_nothing(scheduler, tmp_path):
    network, marker = Linear(), tmp_path / "killed"

    def dies_once(x):
        if network.received > 30 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return network(x)

    result = attack(dies_once, scheduler=scheduler)
    assert same_results(result, attack(Linear())) and result.overhead[LOST] > 0
    with Client(scheduler, set_as_default=False) as client:
        client.wait_for_workers(2)


def test_a_worker_killed_in_every_later_unit_never_hangs_the_run(tmp_path):
    network, out = Linear(), tmp_path / "run"

    def dies_in_each_unit(x):
        done = len(list(out.glob("checkpoint/unit-?.safetensors")))
        if done and not (marker := tmp_path / f"killed-{done}").exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return network(x)

    run = partial(ea.attack, images=IMAGES[:6], method=ea.Pixel(2), budget=20, unit_size=2)
    assert same_results(run(dies_in_each_unit, workers=1, out=out), run(Linear()))
    assert len(list(tmp_path.glob("killed-*"))) == 2


def test_a_run_whose_workers_never_come_back_ends(monkeypatch):
    monkeypatch.setattr("evo_attack.executors.cluster.LONGEST_WAIT_FOR_WORKERS", 1)
    cluster = LocalCluster(n_workers=1, **LOCAL)
    options = {"scheduler": cluster.scheduler_address, "progress": lambda _: cluster.scale(0)}
    with cluster, pytest.raises(ea.ModelError, match="workers have died"):
        attack(lambda x: time.sleep(9), **options)


def test_the_command_starts_its_own_workers(command):
    arguments = ("fool", "demo:mnist", "--budget", 60, "--runs", 2, "--workers", 2, "--out", "run")
    code, printed, _ = command(*arguments)
    assert code == 0 and "seed-1" in printed and os.path.exists("run/report.html")  # noqa: PTH110
