import pytest
import torch
from torch import nn

import evo_attack as ea
from evo_attack.testing.toys import Linear, convolutional, random_images, same_results

IMAGES = random_images(8)


def attack(model, **options):
    return ea.attack(model, IMAGES, None, ea.Pixel(2), 40, **options)


def test_a_model_in_train_mode_is_attacked_in_eval_mode():
    assert same_results(attack(convolutional().train()), attack(convolutional().eval()))


def test_a_module_hidden_in_a_function_is_protected_too():
    network = convolutional().train()
    result = attack(lambda x: network(x))
    assert same_results(result, attack(convolutional().eval()))
    assert network[1].training and network[1].num_batches_tracked == 0


def test_convolutions_get_channels_last_memory():
    model, layouts = convolutional(), []
    model.register_forward_pre_hook(lambda _, x: layouts.append(x[0].stride(1) == 1))
    attack(model)
    assert all(layouts[1:])


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        layers = convolutional()
        self.convolution, self.head = layers[0], layers[5]

    def forward(self, x):
        return self.head(self.convolution(x).view(len(x), -1))


def test_a_view_that_channels_last_would_break_costs_nothing():
    result = attack(Viewing())
    assert result.success.any() and result.overhead == {}


def test_any_other_refusal_of_channels_last_is_survived():
    def refuse(_, inputs):
        assert inputs[0].is_contiguous()

    model = convolutional()
    model.register_forward_pre_hook(refuse)
    assert attack(model).overhead == {"channels-last refused": 7}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_model_keeps_its_precision(dtype):
    model, seen = convolutional().to(dtype), set()
    model[5].register_forward_hook(lambda _, inputs, output: seen.add(output.dtype))
    result = attack(model)
    assert seen == {dtype} and result.success.any() and not result.notes


def test_a_model_that_changes_its_input_and_reuses_its_output():
    network, memory = Linear(), torch.zeros(4, 4)

    def model(x):
        memory[: len(x)] = network(x)
        x.zero_()
        return memory[: len(x)]

    assert same_results(attack(model, batch_size=4), attack(Linear()))


def test_compile_is_an_option(monkeypatch):
    compile, compiled = torch.compile, []

    def without_a_compiler(network, **options):
        compiled.append(network)
        return compile(network, backend="eager", **options)

    monkeypatch.setattr(torch, "compile", without_a_compiler)
    model = convolutional()
    assert same_results(attack(model, compile=True), attack(model))
    assert compiled == [model]


def test_a_success_of_the_compiled_model_alone_does_not_count(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda network, **_: lambda x: network(x).roll(1, 1))
    result = ea.attack(Linear(), IMAGES[:1], None, ea.Linf(1 / 255), 60, compile=True)
    assert not result.success.any() and "budget spent" not in result.status


def test_cudnn_is_steady_during_a_run_and_as_it_was_afterwards(monkeypatch):
    cudnn, seen, network = torch.backends.cudnn, set(), Linear()
    monkeypatch.setattr(cudnn, "benchmark", True)
    attack(lambda x: seen.add((cudnn.benchmark, cudnn.deterministic)) or network(x))
    assert seen == {(False, True)} and (cudnn.benchmark, cudnn.deterministic) == (True, False)


@pytest.mark.parametrize("device", ["cuda:99", "gpu"])
def test_an_unusable_device(device):
    with pytest.raises(ea.InputError, match="cannot be used"):
        attack(Linear(), device=device)


def test_images_of_the_wrong_size_are_explained():
    with pytest.raises(ea.ModelError, match="3x9x9.*--shape"):
        ea.attack(convolutional(), random_images(2, (3, 9, 9)))


def test_a_loaded_model_can_be_called_on_pixels():
    model = ea.load_model(Linear(), mean=0.5, std=0.5)
    assert torch.equal(model(IMAGES), Linear()(IMAGES / 255 * 2 - 1))
