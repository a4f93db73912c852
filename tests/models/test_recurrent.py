"""Recurrent networks, under the rule that cuDNN sets for them."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import evo_attack as ea
from evo_attack.testing.toys import random_images

IMAGES = random_images(12, (1, 8, 8))


class RowReader(nn.Module):
    def __init__(self, kind, packed):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.packed = kind(8, 4, num_layers=2, dropout=0.5, batch_first=True), packed

    def forward(self, images):
        rows = 4 * images[:, 0] - 2
        if self.packed:
            rows = nn.utils.rnn.pack_padded_sequence(rows, [8] * len(rows), batch_first=True)
        state = self.rows(rows)[1]
        return 9 * (state[0] if isinstance(state, tuple) else state)[-1]


class LikeCudnn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.lstm, torch.gru, torch.rnn_tanh) and args[0].requires_grad:
            is_training = args[6 if isinstance(args[3], bool) else 7]
            if not is_training:
                raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_gradients_are_those_of_eval_mode(kind, packed):
    network, images = RowReader(kind, packed).eval(), (IMAGES / 255).requires_grad_()
    asked = []
    network.register_forward_hook(lambda _, inputs, outputs: asked.append((inputs[0], outputs)))
    with LikeCudnn():
        with pytest.raises(RuntimeError, match="training mode"):
            network(images)
        result = ea.attack(network, IMAGES, None, ea.PGD(0.2, 5), device="cpu")
    assert result.summary()["errors"] == 0 and not network.training
    inputs, outputs = next(call for call in asked if call[0].requires_grad)
    assert torch.allclose(outputs, network(inputs), atol=1e-5)


def test_training_attacks_them_too():
    method = ea.Training("fast", epochs=1, final_images=0)
    with LikeCudnn():
        trained = ea.train(RowReader(nn.LSTM, False), IMAGES, torch.arange(12) % 4, method)
    assert trained.best_epoch == 1
