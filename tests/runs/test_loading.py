"""Every kind of result shows itself alike, and comes back from its folder."""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch

import cppn
import evo_attack as ea
from evo_attack.testing.toys import SHAPE, Linear, convolutional, random_images, same_results

IMAGES = random_images(12)
FORMAT_1 = Path(__file__).parent / "format-1"
MODEL = partial(ea.load_model, class_names="cat,=dog,sky,sea")
RUNS = {
    "attack": lambda out: ea.attack(
        MODEL(Linear()), IMAGES, None, ea.Pixel(), 30, limit=9, unit_size=4, out=out
    ),
    "all targets": lambda out: ea.attack(
        Linear(), IMAGES, None, ea.Linf(), 30, target="all", out=out
    ),
    "cut off": lambda out: ea.attack(
        Linear(), IMAGES, None, ea.Linf(), access="label", max_queries=9, out=out
    ),
    "patch": lambda out: ea.attack(Linear(), IMAGES, None, ea.UniversalPatch(0.2, 9), out=out),
    "noise": lambda out: ea.fool(
        MODEL(Linear()), SHAPE, budget=200, classes=["sea", "=dog"], out=out
    ),
    "cppn": lambda out: ea.fool(Linear(), SHAPE, ea.CPPN(), 900, out=out),
    "training": lambda out: ea.train(
        convolutional(), IMAGES, torch.arange(12) % 4, ea.Training(epochs=2), out=out
    ),
    "comparison": lambda out: ea.compare(
        [Linear(), Linear(seed=1)],
        IMAGES[:4],
        None,
        ea.Threats("l2", l2=0.3),
        40,
        max_queries=700,
        out=out,
    ),
}


def assert_shows_itself(result):
    table = result.table()
    assert isinstance(result, ea.BaseResult) and len(set(map(len, table.values()))) == 1
    assert json.loads(json.dumps(table, allow_nan=False)) == table
    assert json.dumps(result.summary()) and result.plot().axes[0].has_data()


@pytest.mark.parametrize("kind", RUNS)
def test_a_folder_loads_as_the_result_that_wrote_it(kind, tmp_path):
    result = RUNS[kind](tmp_path / "run")
    loaded = ea.load_result(shutil.move(tmp_path / "run", tmp_path / "moved"))
    assert_shows_itself(loaded)
    assert type(loaded) is type(result) and loaded.summary() == result.summary()
    assert loaded.table() == result.table()
    for name in ("history", "method", "encoding"):
        assert getattr(loaded, name, None) == getattr(result, name, None)
    if isinstance(result, ea.Result):
        assert same_results(loaded, result)
        assert not result.patch or torch.equal(loaded.patch.image, result.patch.image)
    elif isinstance(result, ea.Fooled):
        assert torch.equal(loaded.images, result.images)
        assert kind != "cppn" or torch.equal(cppn.render(loaded.genomes, 8, 8), result.images)
    elif isinstance(result, ea.Trained):
        assert torch.allclose(loaded.model(IMAGES), result.model(IMAGES), atol=1e-5)


def test_a_folder_of_several_runs_loads_as_a_list(tmp_path):
    results = ea.fool_many(Linear(), SHAPE, seeds=[4, 2], budget=60, out=tmp_path)
    assert [one.table() for one in ea.load_result(tmp_path)] == [one.table() for one in results]


def test_checks_and_replays_are_of_the_family(tmp_path):
    model = Linear()
    labels = model.predict(IMAGES)
    checked = ea.check(model, IMAGES, labels)
    replayed = ea.replay(ea.attack(model, IMAGES, None, ea.PGD(0.2), out=tmp_path), model)
    for result in (checked, replayed, ea.check(ea.load_model(model, shape=SHAPE))):
        assert_shows_itself(result)
    assert checked.table()["predicted"] == labels.tolist()
    assert replayed.table()["fooled"] == [True] * 12


@pytest.mark.parametrize("kind", ["attack", "labels", "comparison", "fooling", "training"])
def test_format_1_loads(kind):
    loaded = ea.load_result(FORMAT_1 / kind)
    assert_shows_itself(loaded)
    saved = json.loads((FORMAT_1 / kind / "run.json").read_text())["summary"]
    assert all(
        loaded.summary()[key] == saved[key] for key in ("fooled", "best_epoch") if key in saved
    )
    if kind == "attack":
        assert torch.equal(Linear().predict(loaded.adversarial), loaded.predicted)
    if kind == "comparison":
        assert set(loaded.trials[1].result.status) == {ea.Status.INCONCLUSIVE}
        with pytest.raises(ea.InputError, match="not fooled"):
            loaded.trials[1].result.adversarial  # noqa: B018


def test_an_older_fooling_run_names_what_was_run_and_is_read_back_by_its_call(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "fooling", tmp_path / "run")
    loaded = ea.load_result(folder)
    assert loaded.encoding == ea.CPPN(max_hidden=2, tiles=1, mutation="paper")
    arguments, options = (Linear(), SHAPE, ea.CPPN(max_hidden=2), 400), {"classes": [0, 1]}
    with pytest.raises(ea.InputError, match="access was 'scores'"):
        ea.fool(*arguments, access="top1", device="cpu", out=folder, **options)
    again = ea.fool(*arguments, device="cpu", out=folder, **options)
    assert torch.equal(again.images, loaded.images) and again.queries == loaded.queries
    assert torch.allclose(again.confidence, loaded.confidence)
    assert ea.load_result(folder).summary()["median_confidence"] > 0.25


def test_a_folder_begun_when_direct_was_the_default_goes_on_with_it(tmp_path):
    first = ea.fool(Linear(), SHAPE, ea.Direct(), 60, out=tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    for name in ("tiles", "grid", "refine_at"):
        del record["identity"]["encoding"][name], record["encoding"][name]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert torch.equal(ea.fool(Linear(), SHAPE, budget=60, out=tmp_path).images, first.images)


def test_an_older_run_does_not_pass_for_one_with_a_mask_or_a_criterion(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "attack", tmp_path / "run")
    for options in ({"mask": (0, 0, 2, 2)}, {"criterion": "top2"}):
        with pytest.raises(ea.InputError, match="was None and is now"):
            ea.attack(
                Linear(), IMAGES[:3], None, ea.Pixel(3), 30, device="cpu", out=folder, **options
            )


def test_a_sorted_table_loads_and_a_shortened_or_unfinished_one_says_why_not(tmp_path):
    result, table = RUNS["attack"](tmp_path), tmp_path / "results.csv"
    head, *lines = table.read_text("utf-8").splitlines()
    table.write_text("\n".join([head, *reversed(lines)]), "utf-8")
    assert ea.load_result(tmp_path).table() == result.table()
    shutil.rmtree(tmp_path / "checkpoint")
    assert ea.load_result(tmp_path).table()["queries"] == result.queries.tolist()
    table.write_text("\n".join([head, *lines[1:]]), "utf-8")
    with pytest.raises(ea.InputError, match="do not add up"):
        ea.load_result(tmp_path)
    with pytest.raises(ea.InputError, match="has not finished"):
        ea.load_result(FORMAT_1 / "interrupted")


def test_success_within_takes_several_budgets():
    result = ea.attack(Linear(), IMAGES, None, ea.Linf(), 100)
    costs = result.first_success[result.success]
    expected = [float((costs <= budget).sum() / 12) for budget in (1, 20, 100)]
    assert (
        result.success_within([1, 20, 100]) == expected and expected[0] < expected[1] < expected[2]
    )
    assert result.success_within(20) == expected[1]


def test_notes_are_text_with_a_code():
    (note,) = ea.attack(Linear(), IMAGES, None, ea.Linf(1 / 255, "random"), 20).notes
    assert (
        note.startswith("Random search failed")
        and pickle.loads(pickle.dumps(note)).code == "random"
    )
