"""How each search's least fooling distance fell as its queries went by."""

import torch
from torch import Tensor


def no_trail(rows: int) -> list[Tensor]:
    return [torch.zeros(0, 2, device="cpu")] * rows


class Trail:
    """It stays on the device until it is read, so that no generation waits for it."""

    def __init__(self) -> None:
        self._points: list[Tensor] = []

    def add(self, queries: Tensor, distances: Tensor) -> None:
        """For all the rows."""
        self._points.append(torch.stack([queries.float(), distances.float()], 1))

    def by_row(self, rows: int) -> list[Tensor]:
        """For each, (improvements, 2): the queries, and the distance."""
        if not self._points:
            return no_trail(rows)
        points = torch.stack(self._points, 1).cpu()
        least = points[:, :, 1].cummin(1).values
        before = torch.cat([torch.full_like(least[:, :1], torch.inf), least[:, :-1]], 1)
        improved = least < before
        return list(points[improved].split(improved.sum(1).tolist()))
