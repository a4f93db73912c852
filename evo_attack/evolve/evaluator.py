"""What attacks and fooling share between a search and the oracle: its limits, and confirmation."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from evo_attack.data.image_format import Shape
from evo_attack.errors import InputError
from evo_attack.oracle.counting import Oracle

REPEATS = 20
"""How often an image is asked again once the model's answers are known to vary."""
REPEATS_TO_FOOL = 19
"""Nearly all, since a long search gives luck hundreds of tries."""
REPEATS_TO_BE_RIGHT = 11
Judge = Callable[[Tensor], Tensor]
"""Maps the latest outputs for all the images to a value for each claim, higher being better."""


class Confirmation(NamedTuple):
    """Per claim.

    Attributes:
        values: (rounds, claims), NaN where it was not asked about.
        believed: The value that the needed number of repeats reached, or else the lowest.
        outputs: The model's numbers behind that value.
    """

    values: Tensor
    believed: Tensor
    outputs: Tensor


class Evaluator(ABC):
    """What DEAP lacks: budgets, goals and proof. No search grades itself.

    Attributes:
        active: The rows of the searches that are still running.
    """

    active: Tensor

    def __init__(self, oracle: Oracle, generator: Generator) -> None:
        self.oracle, self.generator = oracle, generator
        self._repeated = 0

    @property
    @abstractmethod
    def running(self) -> bool: ...

    @abstractmethod
    def evaluate(self, genes: Any, render: Callable[..., Tensor]) -> Tensor: ...

    @abstractmethod
    def settle(
        self, render: Callable[..., Tensor], retire: Callable[[Tensor], None]
    ) -> dict[str, float]:
        """Close a generation, and return its line for the logbook."""

    @abstractmethod
    def _rounds(self, images: int) -> int:
        """How often so many images are to be asked again, by what is known of the model now."""

    def _confirm(
        self,
        images: Tensor,
        rows: Tensor | None,
        judge: Judge,
        *,
        image_of: Tensor | None = None,
        focus: Tensor | None = None,
        needed: int = REPEATS_TO_FOOL,
    ) -> Confirmation:
        """Judge claims about images by fresh answers alone.

        With `rows`, each image has a budget and one claim, which is asked about only until it is
        certain whether `needed` of its values are positive. Otherwise all share a budget, and
        `image_of` gives each claim's image.
        """
        oracle, values, outputs = self.oracle, list[Tensor](), list[Tensor]()
        while len(values) < self._rounds(len(images)):
            if rows is None or not (values or oracle.varies):
                if values and oracle.left_in_budget < len(images):
                    break
                outputs.append(self._ask_again(images, rows, focus))
                values.append(judge(outputs[-1]))
                continue
            so_far = torch.stack(values) if values else rows.new_zeros(0, len(rows))
            undecided = ((so_far > 0).sum(0) < needed) & ((so_far <= 0).sum(0) <= REPEATS - needed)
            granted = oracle.grant(rows, undecided[:, None])[:, 0]
            asked = granted.nonzero()[:, 0]
            if len(asked) == 0 and values:
                break
            latest = torch.zeros(len(rows), oracle.columns or 0, device=rows.device)
            if len(asked):
                fresh = self._ask_again(
                    images[asked], rows[asked], focus if focus is None else focus[asked]
                )
                latest = latest.to(fresh.dtype).index_copy_(0, asked, fresh)
            outputs.append(latest)
            values.append(judge(latest).where(granted, torch.nan))
        table = torch.stack(values)
        if len(values) == 1:
            return Confirmation(
                table, values[0], outputs[0] if image_of is None else outputs[0][image_of]
            )
        forgiven = ((~table.isnan()).sum(0, keepdim=True) - needed).clamp(min=0)
        chosen = table.nan_to_num(torch.inf).argsort(dim=0, stable=True).gather(0, forgiven)
        image_of = torch.arange(len(images), device=images.device) if image_of is None else image_of
        return Confirmation(
            table, table.gather(0, chosen)[0], torch.stack(outputs)[chosen[0], image_of]
        )

    def _ask_again(self, images: Tensor, rows: Tensor | None, focus: Tensor | None) -> Tensor:
        """The very first goes alone, to show a model whose answers depend on the batch."""
        apart = not self._repeated and len(images) > 1
        self._repeated += len(images)
        outputs = [
            self.oracle.ask_again(
                images[part],
                rows if rows is None else rows[part],
                focus if focus is None else focus[part],
            )
            for part in ([slice(1), slice(1, None)] if apart else [slice(None)])
        ]
        return torch.cat(outputs) if apart else outputs[0]


def require_images(rendered: Any, count: int, shape: Shape) -> None:
    if not isinstance(rendered, Tensor):
        found = type(rendered).__name__
    elif rendered.dtype != torch.uint8 or rendered.shape != (count, *shape):
        found = f"{rendered.dtype} {tuple(rendered.shape)}"
    else:
        return
    raise InputError(f"render must return a torch.uint8 tensor of {(count, *shape)}, not {found}.")
