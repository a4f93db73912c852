"""From the user's `target=` to the goal of each search."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from evo_attack.data.classes import NONE, Classes
from evo_attack.data.labels import to_indices
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError


@dataclass(frozen=True)
class Targets:
    """Either a `rule` (None, "random" or "all"), or one class per image."""

    rule: str | None = None
    per_image: Tensor | None = None

    @classmethod
    def given(cls, target: Any, source: ImageSource, classes: Classes) -> Targets:
        if target is None or (isinstance(target, str) and target in ("random", "all")):
            return cls(target)
        indices = to_indices(target, classes, "target")
        images = len(source)
        if len(indices) == source.total:
            indices = indices[list(source.places)]
        if len(indices) not in (1, images):
            raise InputError(f"There are {images} images, but {len(indices)} targets.")
        return cls(per_image=indices.expand(images))

    @property
    def targeted(self) -> bool:
        return self.rule is not None or self.per_image is not None

    def per_image_searches(self, classes: int) -> int:
        return classes - 1 if self.rule == "all" else 1

    def describe(self) -> str | int | list[int] | None:
        if self.per_image is None:
            return self.rule
        one_class = len(self.per_image.unique()) == 1
        return int(self.per_image[0]) if one_class else self.per_image.tolist()

    def of(self, images: Sequence[int]) -> Targets:
        return self if self.per_image is None else Targets(per_image=self.per_image[list(images)])

    def known(self, rows: Tensor) -> Tensor | None:
        """The class whose clean score each image's search needs; None if it may be any."""
        if self.per_image is not None:
            return self.per_image.to(rows.device)[rows]
        return None if self.rule else torch.zeros_like(rows)

    def searches(self, labels: Tensor, classes: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """Each search's image, and its target."""
        images = torch.arange(len(labels), device=labels.device)
        if self.per_image is not None:
            return images, self.per_image.to(labels.device)
        if self.rule is None:
            return images, torch.full_like(labels, NONE)
        if self.rule == "random":
            others = torch.randint(
                classes - 1, labels.shape, generator=generator, device=labels.device
            )
        else:
            others = torch.arange(classes - 1, device=labels.device).repeat(len(labels))
            images = images.repeat_interleave(classes - 1)
        return images, others + (others >= labels[images].clamp(min=0))
