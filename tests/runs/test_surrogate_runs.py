"""How surrogates are named, counted, refused and remembered."""

import copy
import json
import logging
import shlex
from pathlib import Path

import pytest
import torch

import evo_attack as ea
from evo_attack.models import loading, surrogates
from evo_attack.report.attack_chapter import attack_command
from evo_attack.testing.toys import SHAPE, Linear, convolutional, random_images, same_results
from tests.servers.fake import FakeServer

IMAGES = random_images(8)
METHOD = ea.Linf(3 / 255)


def attack(model=None, method=METHOD, budget=30, **options):
    return ea.attack(model or Linear(), IMAGES, None, method, budget, **options)


def test_passes_are_counted_apart_from_queries_and_follow_the_dial(tmp_path):
    passes = []
    for dial in (1, 3):
        victim, surrogate = Linear(), Linear(seed=1)
        result = attack(
            victim, surrogate=surrogate, surrogate_passes=dial, out=tmp_path / str(dial)
        )
        summary = result.summary()
        assert summary["total_queries"] == victim.received and result.overhead == {}
        assert summary["surrogate_passes"] == surrogate.received
        assert 0 < summary["surrogate_seconds"] < summary["seconds"]
        assert ea.load_result(result.folder).summary() == summary
        passes.append(result.surrogate_passes)
    assert 1.8 * passes[0] < passes[1] < 3.5 * passes[0]
    assert attack().summary()["surrogate_passes"] == 0


def test_a_served_model_is_worth_more_passes():
    with FakeServer() as server:
        served = attack(server.url(), budget=3, surrogate=Linear())
    local = attack(budget=3, surrogate=Linear())
    assert (served.settings["surrogate_passes"], local.settings["surrogate_passes"]) == (8, 2)


def test_the_surrogate_comes_back_untouched():
    surrogate = convolutional().train()
    weights = copy.deepcopy(surrogate.state_dict())
    attack(surrogate=surrogate)
    assert surrogate.training and all(weight.grad is None for weight in surrogate.parameters())
    assert all(torch.equal(value, weights[key]) for key, value in surrogate.state_dict().items())
    assert not torch.backends.cudnn.deterministic


def test_a_surrogate_with_the_models_weights_is_pointed_out():
    model = convolutional()
    assert "surrogate_is_the_model" in attack(model, surrogate=model).summary()["note_codes"]
    assert attack(model, surrogate=convolutional(seed=1)).summary()["note_codes"] == []


def test_a_surrogate_of_a_fixed_batch_size():
    program = torch.export.export(convolutional().eval(), (torch.rand(3, *SHAPE),))
    assert attack(method=ea.Linf(0.1), surrogate=program).success.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"surrogate": lambda x: Linear()(x).detach()}, "cannot be a surrogate: .*carry none"),
        ({"surrogate": lambda x: Linear()(x).detach().numpy()}, "cannot be a surrogate"),
        ({"surrogate": "http://127.0.0.1:9/v2/models/m"}, "URL cannot be a surrogate"),
        ({"surrogate": Linear((3, 9, 9))}, "surrogate Linear cannot be used.*shape"),
        ({"surrogate": "resnet"}, "names no model"),
        ({"surrogate": 3}, "A model is a module"),
        ({"surrogate": Linear(), "surrogate_passes": 0}, "whole number of 1"),
        ({"surrogate_passes": 4}, "needs a surrogate"),
        ({"surrogate": "auto", "method": ea.PGD()}, "would go unused with PGD"),
        ({"surrogate": "auto", "method": ea.Pixel.paper()}, "would go unused"),
    ],
)
def test_a_surrogate_that_cannot_serve_is_refused_before_any_query(options, message, tmp_path):
    victim = Linear()
    with pytest.raises(ea.InputError, match=message):
        attack(victim, out=tmp_path / "run", **options)
    assert victim.received == 0 and not (tmp_path / "run").exists()


def test_a_surrogate_that_fails_midway_costs_no_answer_twice(tmp_path):
    reference, victim, surrogate = Linear(), Linear(), Linear(seed=1)
    unbroken = attack(reference, surrogate=surrogate)

    def fail(*_):
        if victim.received > 0.5 * reference.received:
            raise RuntimeError("broken")

    with surrogate.register_forward_hook(fail), pytest.raises(ea.ModelError, match="surrogate"):
        attack(victim, surrogate=surrogate, out=tmp_path)
    resumed = attack(victim, surrogate=surrogate, out=tmp_path)
    assert same_results(resumed, unbroken)
    assert "repeats after an interruption" not in resumed.overhead


@pytest.mark.parametrize(
    "other",
    [
        {},
        {"surrogate": Linear(seed=2)},
        {"surrogate": [Linear(seed=1), Linear(seed=2)]},
        {"surrogate": ea.load_model(Linear(seed=1), class_names="a,b,c,d")},
        {"surrogate": Linear(seed=1), "surrogate_passes": 1},
    ],
)
def test_the_surrogate_is_part_of_a_runs_identity(other, tmp_path):
    first = attack(budget=5, surrogate=Linear(seed=1), out=tmp_path)
    assert same_results(first, attack(budget=5, surrogate=Linear(seed=1), out=tmp_path))
    with pytest.raises(ea.InputError, match="another run.*surrogate"):
        attack(budget=5, out=tmp_path, **other)


def test_a_folder_from_before_surrogates_does_not_pass_for_one_with(tmp_path):
    attack(budget=5, out=tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    for part in (record["identity"]["settings"], record["settings"], record["summary"]):
        for key in [key for key in part if key.startswith("surrogate")]:
            del part[key]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert ea.load_result(tmp_path).summary()["surrogates"] == []
    with pytest.raises(ea.InputError, match="another run.*surrogate"):
        attack(budget=5, surrogate=Linear(), out=tmp_path)


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((1, 28, 28), "demo:mnist"),
        ((3, 64, 48), "demo:cifar10"),
        ((1, 96, 96), surrogates.FOR_PHOTOS),
    ],
)
def test_auto_names_its_choice_before_it_loads_anything(shape, spec, monkeypatch, caplog):
    def download(name, weights):
        assert f"The surrogate is timm:{name}: a 22 MB download" in caplog.text
        return ea.load_model(convolutional(), shape=SHAPE)

    monkeypatch.setitem(loading._HUBS, "timm", download)
    subject = Linear(shape), random_images(2, shape), None, METHOD, 3
    with caplog.at_level(logging.WARNING):
        assert ea.attack(*subject).summary()["surrogates"] == [] and not caplog.text
        assert ea.attack(*subject, surrogate="auto").summary()["surrogates"] == [spec]
    assert spec in caplog.text


def test_a_comparison_has_a_column_for_it(tmp_path):
    threats = ea.Threats("linf", linf=3 / 255, last_budget=0)
    subject = Linear(), random_images(24), None, threats, 12
    comparison = ea.compare(*subject, surrogate=Linear(), out=tmp_path)
    summary, plain = comparison.summary(), ea.compare(*subject).summary()
    (case,), (blind,) = summary["worst_case"], plain["worst_case"]
    assert (
        case["fooled_with_surrogate"] > case["fooled_with_queries"] == blind["fooled_with_queries"]
    )
    assert blind["fooled_with_surrogate"] is None and summary["surrogate_passes"] > 0
    assert comparison.table()["sees"].count("surrogate") == 1
    assert ea.load_result(tmp_path).summary() == summary
    assert ">Surrogate</th>" in (tmp_path / "report.html").read_text()
    with pytest.raises(ea.InputError, match="another run"):
        ea.compare(*subject, surrogate=Linear(seed=1), out=tmp_path)


def test_the_command_takes_several_and_its_report_can_repeat_it(command):
    arguments = "linf demo:mnist demo:mnist --eps 0.2 --first 3 --budget 9 --surrogate-passes 1"
    code, printed, messages = command(
        *arguments.split(), "--surrogate", "demo:cifar10", "--surrogate", "auto", "--out", "first"
    )
    assert code in (0, 4) and "The surrogate is demo:mnist" in messages
    assert "demo:cifar10, demo:mnist" in printed and "Surrogate passes, not queries" in printed
    again = attack_command(json.loads(Path("first/run.json").read_text()))
    command(*shlex.split(again)[1:], "--out", "second")
    assert same_results(ea.load_result("first"), ea.load_result("second"))


def test_a_config_file_names_it_from_its_own_folder(command):
    Path("study").mkdir()
    Path("study/nets.py").write_text("import evo_attack as ea\nnet = ea.load_model('demo:mnist')")
    Path("study/c.toml").write_text('surrogate = "nets.py:net"\nthreats = "l2"\nl2 = 2\nbudget = 5')
    _, printed, _ = command(
        "compare", "demo:mnist", "demo:mnist", "--first", 2, "--config", "study/c.toml"
    )
    assert "Surrogate" in printed and "nets.py:net" in printed
