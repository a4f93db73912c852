"""Gradients with respect to images, counted and batched by an oracle like any query."""

from collections.abc import Callable

import torch
from torch import Tensor

from evo_attack.errors import ModelError, NoGradients, is_out_of_memory
from evo_attack.oracle.answers import Answers
from evo_attack.oracle.counting import Oracle, Score

Objective = Callable[[Tensor, slice], Tensor]
"""Maps the scores of a slice of the images to one value each, higher being nearer the goal."""


def with_graph(score: Score, inputs: Tensor, then: Callable[[Tensor], object]) -> Tensor:
    """The outputs for inputs that require a gradient. `then` gets them while they have a graph."""
    try:
        with torch.enable_grad():
            outputs = score(inputs)
            if outputs.requires_grad:
                then(outputs)
    except RuntimeError as error:
        # Torch has no class of error for this.
        if is_out_of_memory(error) or "grad" not in str(error):
            raise ModelError(str(error)) from error
        raise NoGradients(f"the model refuses them ({error.__cause__ or error})") from error
    # A constant model has no graph either, and its zero gradient is the truth.
    if not outputs.requires_grad and (outputs != outputs[0]).any():
        raise NoGradients("the model's outputs carry none")
    return outputs.detach()


def differentiate(
    oracle: Oracle, images: Tensor, rows: Tensor | None, objective: Objective
) -> tuple[Answers, Tensor]:
    """The answers to uint8 or [0, 1] images, and the objective's gradient on the [0, 1] scale."""
    gradient = torch.zeros_like(images, dtype=torch.float32)

    def with_backward_pass(score: Score, batch: Tensor, start: int) -> Tensor:
        part = slice(start, start + len(batch))
        inputs = (batch / 255 if batch.dtype == torch.uint8 else batch.detach()).requires_grad_()

        def backward(outputs: Tensor) -> None:
            total = objective(oracle.read(outputs).scores, part).sum()
            if not total.requires_grad:
                raise NoGradients("the criterion carries none")
            gradient[part] = torch.autograd.grad(total, inputs, materialize_grads=True)[0]

        return with_graph(score, inputs, backward)

    answers = oracle.read(oracle.outputs(images, rows, with_backward_pass))
    return answers, gradient.nan_to_num_(0, 0, 0)
