"""The bounds of searches that go on after a success, and how their distances fell."""

import torch
from torch import Tensor

from evo_attack.threats import Threat

CONFIRMED_AGAIN = 0.5
"""While a steady model's successes shrink, one is confirmed each time the distance has halved."""


def no_trail(rows: int) -> list[Tensor]:
    return [torch.zeros(0, 2, device="cpu")] * rows


class Shrinking:
    """Per row of an evaluator.

    Attributes:
        bounds: The threat's, or what the successes so far have left of it.
        confirmed: The least distance that has been confirmed; infinite if none has.
        tightened: Whether any bound has fallen.
    """

    def __init__(self, threat: Threat, like: Tensor) -> None:
        self.threat, self.tightened = threat, False
        self.bounds = torch.full_like(like, threat.bound, dtype=torch.float32)
        self.confirmed = torch.full_like(self.bounds, torch.inf)
        self._best = torch.full_like(like, -torch.inf, dtype=torch.float32)
        self._lift = torch.zeros_like(self._best)
        # They stay on the device until they are read, so that no generation waits for them.
        self._points: list[Tensor] = []

    def tighten(self, distances: Tensor, queries: Tensor, clean_fitness: Tensor | None) -> None:
        """To the least distances so far. `clean_fitness` is for a search that needs `lifted`."""
        bounds = self.bounds.minimum(self.threat.tightened(distances))
        if clean_fitness is not None:
            self._lift = (self._best - clean_fitness).where(bounds < self.bounds, self._lift)
        self.bounds, self.tightened = bounds, True
        self._points.append(torch.stack([queries.float(), distances.float()], 1))

    def lifted(self, rows: Tensor, fitness: Tensor) -> Tensor:
        """A parent's fitness was measured under an older bound, and no child could match it.

        So from each tightening on, the original counts as much as the best so far.
        """
        fitness = fitness + self._lift[rows]
        self._best.scatter_reduce_(0, rows, fitness, "amax")
        return fitness

    def worth_confirming(self, distances: Tensor, answers_vary: bool) -> Tensor:
        """A smaller gain would not pay for its confirmation, and waits for the end."""
        limit = self.bounds if answers_vary else CONFIRMED_AGAIN * self.confirmed
        return (distances <= limit.to(distances.dtype)) | (self.bounds <= 0)

    def trail(self) -> list[Tensor]:
        """For each row, (improvements, 2): the queries, and the distance."""
        if not self._points:
            return no_trail(len(self.bounds))
        points = torch.stack(self._points, 1).cpu()
        least = points[:, :, 1].cummin(1).values
        before = torch.cat([torch.full_like(least[:, :1], torch.inf), least[:, :-1]], 1)
        improved = least < before
        return list(points[improved].split(improved.sum(1).tolist()))
