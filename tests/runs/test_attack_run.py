import csv
import json
import warnings

import pytest
import torch
from PIL import Image

import evo_attack as ea
from evo_attack.data.pictures import save_png
from evo_attack.results.formatting import wilson_interval
from evo_attack.storage.folder import RunFolder
from evo_attack.testing.toys import Linear, random_images, same_results


def test_ten_images_two_wrong_four_fooled():
    def model(x):
        shade = x.flatten(1).median(1).values
        rival = (
            3 * ((shade > 0.1) & (x.amax((1, 2, 3)) == 1)) + x.flatten(1) @ torch.arange(36.0) / 999
        )
        return torch.stack([x.new_ones(len(x)), rival + 9 * (shade > 0.5)], 1) + 1

    images = torch.tensor([0.2] * 4 + [0.0] * 4 + [0.8] * 2).view(10, 1, 1, 1).expand(10, 1, 6, 6)
    summary = ea.attack(model, images, [0] * 10).summary()
    rates = [summary[name] for name in ("clean_accuracy", "success_rate", "robust_accuracy")]
    assert rates == [8 / 10, 4 / 8, 4 / 10]
    assert summary["success_interval"] == pytest.approx([0.2152, 0.7848], abs=1e-4)
    assert wilson_interval(0, 0) is None


def test_success_within_counts_the_cheap_successes():
    result = ea.attack(Linear(), random_images(20), budget=60)
    assert result.success_within(2) == 0 < result.success_within(10) < result.success_within(60)
    assert result.success_within(60) == pytest.approx(result.summary()["success_rate"])


def test_accuracy_near_chance_is_flagged_before_the_budget_is_spent():
    model, images = Linear(), random_images(20)
    labels = (model.predict(images) + (torch.arange(20) >= 3)) % 4
    with pytest.warns(ea.EvoAttackWarning, match="3 of the first 20.*class order"):
        assert "near chance" in ea.attack(model, images, labels, budget=5).notes[0]
    model.calls.clear()
    with pytest.raises(ea.EvoAttackWarning), warnings.catch_warnings(action="error"):
        ea.attack(model, images, labels)
    assert model.received == 20


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 0},
        {"budget": 1.5},
        {"seed": -1},
        {"confidence": 99},
        {"access": "top0"},
        {"criterion": "top"},
        {"mask": "1,2,3"},
        {"batch_size": 0},
        {"limit": 0},
        {"method": "pixel"},
        {"target": [1, 2]},
        {"target": "cat"},
    ],
)
def test_a_bad_setting_is_named_before_any_query(options, tmp_path):
    model = Linear()
    with pytest.raises(ea.InputError, match=next(iter(options))):
        ea.attack(model, random_images(), out=tmp_path / "run", **options)
    assert model.received == 0 and not (tmp_path / "run").exists()


def test_the_run_folder(tmp_path):
    images = random_images(12)
    names = [f"{'01'[i % 2]}/=same name{i // 2}.png" for i in range(12)]
    for image, name in zip(images, names, strict=True):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        save_png(image, tmp_path / "in" / name)
    model = ea.load_model(Linear(), class_names=["=1+1", "@b", "../c", "d"])
    arguments = (model, tmp_path / "in", "predicted", ea.Pixel(4), 100, 7)
    result = ea.attack(*arguments, unit_size=5, out=tmp_path / "run")

    assert same_results(result, ea.attack(*arguments, unit_size=5))
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["format"], record["state"], record["settings"]["seed"]) == (2, "finished", 7)
    assert record["settings"]["unit_size"] == 5 and record["settings"]["batch_size"] > 0
    assert record["versions"]["torch"] and record["summary"] == result.summary()
    with (tmp_path / "run/results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["queries"]) for row in rows] == result.queries.tolist()
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in row.values())
    assert "=1+1" in {row["label_name"] for row in RunFolder(tmp_path / "run").rows()}
    assert len(list(tmp_path.glob("run/adversarial/*"))) == result.success.sum() > 6
    colours = Image.open(tmp_path / "run/contact-sheet.png").getcolors(2**24)
    assert {colour: count for count, colour in colours}[255, 0, 0] > 500


def test_a_folder_that_holds_something_is_never_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    model = Linear()
    for out, message in ((tmp_path, "not empty"), (tmp_path / "results.csv", "Cannot write")):
        with pytest.raises(ea.InputError, match=message):
            ea.attack(model, random_images(), out=out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"] and model.received == 0


def test_finished_units_outlast_a_failure(tmp_path):
    network = Linear()

    def model(x):
        assert network.received < 4
        return network(x)

    with pytest.raises(ea.ModelError):
        ea.attack(model, random_images(), budget=1, unit_size=2, out=tmp_path)
    folder = RunFolder(tmp_path)
    assert len(folder.rows()) == 4 and folder.record()["state"] == "interrupted"


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(ea.InputError, match="format 99"):
        RunFolder(tmp_path).record()
