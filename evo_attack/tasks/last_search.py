"""An attack on only those images that a comparison's other methods have left."""

from dataclasses import replace
from itertools import compress
from typing import Any

from torch import Tensor

from evo_attack.data.source import ImageSource, Subset
from evo_attack.data.targets import Targets
from evo_attack.results.attack import Result
from evo_attack.tasks.attack import AttackRun


class _Survivors(Subset):
    """With the labels that the earlier run went by, which may be the model's own predictions.

    Without them, survivors that are all of one class would pass for the sign of a broken model.
    """

    def __init__(self, source: ImageSource, chosen: list[int], labels: Tensor | None) -> None:
        super().__init__(source, chosen)
        self.labels, self.classes_given = labels, None

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        images, _ = super().read(start, stop)
        return images, None if self.labels is None else self.labels[start:stop]


class LastSearchRun(AttackRun):
    def __init__(self, *arguments: Any, earlier: Result, survivors: Tensor) -> None:
        """`survivors` is true for some of the rows of `earlier`, which had the same images."""
        super().__init__(*arguments)
        self._earlier, self._survivors = earlier, survivors

    def choose_images(self) -> None:
        earlier, survivors = self._earlier, self._survivors
        labels = earlier.labels[survivors] if earlier.reads_classes else None
        self.source = _Survivors(self.source, survivors.nonzero()[:, 0].tolist(), labels)
        self.masks = None if self.masks is None else self.masks[survivors]
        own = compress(self.starts.own, survivors.tolist())
        self.starts = replace(self.starts, own=list(own))
        if self.targets.targeted:
            self.targets = Targets(per_image=earlier.targets[survivors])
