"""Functions and modules that are not the plain torch kind."""

import numpy as np
import pytest
import torch
from torch import nn

import evo_attack as ea
from evo_attack.storage.identity import network_checksum
from evo_attack.testing.toys import Linear, convolutional, random_images, same_results

IMAGES = random_images(8)


def attack(model, method=None, images=IMAGES, **options):
    return ea.attack(model, images, None, method or ea.Linf(0.1), 40, **options)


def keras_like(batch):
    return (
        Linear()(torch.from_numpy(batch.astype("float32").transpose(0, 3, 1, 2))).detach().numpy()
    )


@pytest.mark.parametrize("input_type", [None, "numpy"])
def test_a_numpy_function(input_type):
    model = ea.load_model(keras_like, layout="nhwc", input_type=input_type)
    result = attack(model, device="cpu")
    assert same_results(result, attack(Linear(), device="cpu"))
    assert result.overhead == ({} if input_type else {"tensor refused": 1})
    with pytest.raises(ea.Unsupported, match="Linf"):
        attack(model, ea.PGD())


def test_a_function_that_fails_both_ways_shows_both_errors():
    with pytest.raises(ea.ModelError, match="as a tensor, .*astype.*as a NumPy array, .*layout"):
        attack(lambda batch: batch.astype(float) @ np.ones((5, 2)))


@pytest.mark.parametrize("method", [ea.Linf(0.1), ea.PGD(0.1)])
def test_a_bgr_model(method):
    model = ea.load_model(lambda x: Linear()(x.flip(1)), channel_order="bgr")
    assert same_results(attack(model, method), attack(Linear(), method))


def test_mean_and_std_follow_the_models_channel_order():
    model = ea.load_model(
        lambda x: x[:, :, 0, 0],
        channel_order="bgr",
        input_range=(0, 255),
        mean=(1, 2, 3),
        outputs="logits",
    )
    assert torch.equal(model(IMAGES), IMAGES[:, :, 0, 0].flip(1) - torch.tensor([1.0, 2, 3]))


def test_a_train_method_that_starts_a_job_is_never_called():
    class Trainer(nn.Sequential):
        def train(self, data=None, **options):
            raise AssertionError("a job was started")

    model = nn.Sequential(Trainer(convolutional()))
    assert same_results(attack(model), attack(convolutional().eval()))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("hidden", [False, True])
def test_a_module_built_in_inference_mode(hidden):
    with torch.inference_mode():
        network = convolutional()
    weight = network[0].weight
    for method in (ea.PGD(0.1), ea.Linf(0.1)):
        model = (lambda x: network(x)) if hidden else network
        assert same_results(attack(model, method), attack(convolutional(), method))
    assert network[0].weight is weight and network[1].running_mean.is_inference()


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantised_module():
    def quantised(seed):
        layers = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
        layers[1].weight.data, layers[1].bias.data = (
            Linear(seed=seed).weight.data / 16,
            torch.zeros(4),
        )
        return torch.ao.quantization.quantize_dynamic(layers, {nn.Linear})

    result = ea.attack(quantised(0), IMAGES, None, ea.Linf(0.3), 200)
    assert result.success.sum() >= 6 and "gpu_refused" not in result.summary()["note_codes"]
    assert len({network_checksum(ea.load_model(quantised(seed))) for seed in (0, 1)}) == 2
    assert "budget spent" not in attack(quantised(0), ea.PGD()).status


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_function_around_a_module_on_the_cpu_runs_on_the_gpu_or_says_so():
    network, devices, shift = convolutional(), set(), torch.zeros(4)
    network.register_forward_hook(lambda _, inputs, output: devices.add(output.device.type))
    assert attack(lambda x: network(x)).overhead == {} and devices == {"cuda"}
    assert "gpu_refused" in attack(lambda x: network(x) + shift).summary()["note_codes"]
    assert not network[0].weight.is_cuda
    first, second = Linear(), Linear()
    late = attack(lambda x: (second if first.calls else first)(x))
    assert same_results(late, attack(Linear())) and "GPU refused" in late.overhead


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_the_cpu_gives_gradients_for_images_on_the_gpu():
    model, gradients = ea.load_model(convolutional()), []
    for device in ("cpu", "cuda"):
        images = (IMAGES / 255).to(device).requires_grad_()
        model(images).sum().backward()
        gradients.append(images.grad.cpu())
    assert torch.allclose(*gradients)


@pytest.mark.parametrize("classes", [["ant", "bee", "cat"], [1, 2, 5]])
def test_scikit_learns_default_onnx_export(tmp_path, classes):
    from skl2onnx import to_onnx
    from sklearn.linear_model import LogisticRegression

    images = random_images(30, (1, 8, 8))
    rows = (images.flatten(1) / 255).numpy()
    fitted = LogisticRegression().fit(rows, classes * 10)
    (tmp_path / "m.onnx").write_bytes(to_onnx(fitted, rows[:1]).SerializeToString())
    result = ea.attack(tmp_path / "m.onnx", images, fitted.predict(rows), ea.Linf(0.2), 60)
    assert result.correct.all() and result.success.all() and result.overhead == {}
    assert np.allclose(result.clean_confidence, fitted.predict_proba(rows).max(1), atol=1e-5)
    function = ea.load_model(fitted.predict_proba, shape=(1, 8, 8), layout="flat-nchw")
    assert np.allclose(function(images), fitted.predict_proba(rows), atol=1e-5)
