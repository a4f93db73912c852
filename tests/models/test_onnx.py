import os

import numpy as np
import pytest

import evo_attack as ea
from evo_attack.testing.toys import Linear, random_images, same_results
from tests.servers.onnx_models import export_linear


@pytest.mark.parametrize(
    ("form", "options"),
    [
        ({}, {}),
        ({"sizes": ("N", 8, 8, 3), "channels_last": True, "dtype": np.uint8}, {}),
        ({"sizes": ("N", 3, "H", "W"), "dtype": np.float16}, {}),
        ({"sizes": ("N", 192), "channels_last": True}, {"layout": "flat-nhwc"}),
        ({"sizes": (1, 3, 8, 8)}, {}),
        ({"sizes": (5, 3, 8, 8)}, {}),
        ({"sizes": ("N", 64), "shape": (1, 8, 8)}, {}),
        ({"sizes": ("N", 8, 8), "shape": (1, 8, 8)}, {}),
        ({"sizes": (1, 64, 1), "shape": (1, 8, 8)}, {}),
        ({"sizes": (1, 64, 1), "shape": (1, 8, 8)}, {"shape": (1, 8, 8), "layout": "flat-nchw"}),
        ({"sizes": ("N", 1, 1, 64), "shape": (1, 8, 8)}, {}),
        ({"sizes": ("N", 64, 3), "channels_last": True}, {}),
    ],
)
def test_each_form_of_input_gives_the_modules_results(tmp_path, form, options):
    shape = form.get("shape", (3, 8, 8))
    model = ea.load_model(export_linear(tmp_path / "m.onnx", **form), **options)
    file, module = (
        ea.attack(m, random_images(9, shape), None, ea.Pixel(2), 40) for m in (model, Linear(shape))
    )
    assert same_results(file, module) and file.success.any()
    assert set(file.overhead) == ({"padding"} if form.get("sizes", "N")[0] == 5 else set())
    assert os.environ["ORT_DISABLE_TELEMETRY"]


def test_a_call_that_fails_counts_only_the_batches_that_ran(tmp_path, monkeypatch):
    model = ea.load_model(export_linear(tmp_path / "m.onnx"))
    runtime, received = model.network._session, []

    def run_with_one_failure(names, inputs, run=runtime.run):
        received.append(len(*inputs.values()))
        if len(received) == 12:
            raise RuntimeError("The device was lost.")
        return run(names, inputs)

    monkeypatch.setattr(runtime, "run", run_with_one_failure)
    arguments = model, random_images(30), None, ea.Pixel(2), 40
    with pytest.raises(ea.ModelError, match="was lost"):
        ea.attack(*arguments, batch_size=4, out=tmp_path / "run")
    assert len(received) == 12
    result = ea.attack(*arguments, batch_size=4, out=tmp_path / "run")
    assert result.summary()["total_queries"] == sum(received)
    assert same_results(result, ea.attack(Linear(), *arguments[1:]))


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (("N", 192), {}, "layout open"),
        (("N", 3, 8, 8), {"shape": "3x9x9"}, "declares"),
        (("N", 3, 8, 8), {"rate": 3}, "behind a URL"),
    ],
)
def test_what_is_open_or_wrong_is_named(tmp_path, sizes, options, message):
    with pytest.raises(ea.InputError, match=message):
        ea.load_model(export_linear(tmp_path / "m.onnx", sizes), **options)


def test_layout_and_range_are_options_of_any_model():
    network, images = Linear(), random_images()
    model = ea.load_model(
        lambda x: network(x.permute(0, 3, 1, 2) / 2 + 0.5), layout="nhwc", input_range=(-1, 1)
    )
    assert same_results(*(ea.attack(m, images, None, ea.PGD()) for m in (model, network)))
