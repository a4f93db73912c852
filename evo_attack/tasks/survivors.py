"""An attack on only those images that other methods have left."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from evo_attack.data.source import ImageSource, Subset
from evo_attack.data.targets import Targets
from evo_attack.results.attack import Result
from evo_attack.storage.folder import RunFolder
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


class SurvivorsRun(AttackRun):
    def __init__(self, *arguments: Any, earlier: Result, survivors: Tensor) -> None:
        """`survivors` is true for some of the rows of `earlier`, which had the same images."""
        super().__init__(*arguments)
        self._earlier, self._survivors = earlier, survivors

    def choose_images(self, folder: RunFolder | None) -> None:
        """Those that it took before a top-up stay, with what it found for them."""
        earlier, chosen = self._earlier, self._survivors
        if folder:
            self.earlier_places = folder.record().get("survivors", [])
            if folder.raised and not self.earlier_places:
                self.earlier_places = sorted(int(row["index"]) for row in folder.rows())
            chosen = chosen | torch.isin(
                earlier.index, earlier.index.new_tensor(self.earlier_places)
            )
            folder.describe(survivors=earlier.index[chosen].tolist())
        self._needed, places = self._survivors[chosen], chosen.nonzero()[:, 0].tolist()
        labels = earlier.labels[chosen] if earlier.reads_classes else None
        self.source = _Survivors(self.source, places, labels)
        self.masks = None if self.masks is None else self.masks[chosen]
        self.starts = replace(self.starts, own=list(compress(self.starts.own, chosen.tolist())))
        if self.targets.targeted:
            self.targets = Targets(per_image=earlier.targets[chosen])

    def needed(self, images: Sequence[int]) -> Tensor:
        return self._needed[list(images)]
