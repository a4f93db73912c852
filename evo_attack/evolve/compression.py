"""A threat for a model that takes JPEG: a change is measured after the server has decoded it."""

import torch
from torch import Tensor

from evo_attack.data.jpeg import Jpeg
from evo_attack.threats import Threat

MOST_SHARE_LOST = 0.25
"""If compression alone takes more of a bound, failing within the rest says too little."""
_TRIES = 4


class AfterJpeg(Threat):
    def __init__(self, threat: Threat, jpeg: Jpeg) -> None:
        self._threat, self._jpeg = threat, jpeg

    @property
    def bound(self) -> float:
        return self._threat.bound

    def distance(self, originals: Tensor, changed: Tensor) -> Tensor:
        return self._threat.distance(originals, self._jpeg.received(changed))

    def contains(
        self, originals: Tensor, changed: Tensor, bounds: Tensor | float, mask: Tensor | None
    ) -> Tensor:
        return self._threat.contains(originals, self._jpeg.received(changed), bounds, mask)

    def crowds(self, originals: Tensor) -> Tensor:
        """(N,) whether compression leaves too little of the bound."""
        return self.distance(originals, originals) > MOST_SHARE_LOST * self.bound

    def project(self, originals: Tensor, changed: Tensor, bounds: Tensor) -> Tensor:
        """Those that only compression takes beyond their bounds are made smaller, to fit."""
        aims, changed = self._threat.distance(originals, changed).float(), changed.clone()
        rows = (aims <= bounds).nonzero()[:, 0]
        for attempt in range(_TRIES):
            excess = self.distance(originals[rows], changed[rows]) - bounds[rows]
            if len(rows := rows[over := excess > 0]) == 0:
                break
            margin = 0 if self._threat.whole else 0.002 * 2**attempt * bounds[rows]
            aims[rows] = torch.clamp(aims[rows] - excess[over] - margin, min=0)
            changed[rows] = self._threat.project(originals[rows], changed[rows], aims[rows])
        return changed
