"""An estimate of the fitness's gradient, to which every answer adds, whether its child won or lost.

It is a Kalman filter that keeps no covariance. In its place stands a prior of where and at which
frequencies the estimate is still wrong, which is itself learned from the errors.
"""

import torch
from torch import Tensor

from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.spectrum import Spectrum


class Slopes(PerSearch):
    """Each search has its own estimate.

    Attributes:
        mean: (searches, C, H, W) the change in fitness for each level.
    """

    per_search = ("mean", "spectrum")

    def __init__(self, originals: Tensor) -> None:
        self.mean = torch.zeros_like(originals, dtype=torch.float32)
        self.spectrum = Spectrum(originals)

    def learn(self, steps: Tensor, changes: Tensor, known: Tensor, weights: Tensor) -> Tensor:
        """Fit the (searches, offspring) `changes` in fitness. Returns how surprising each was.

        Args:
            steps: (searches, offspring, values) in levels.
            weights: (searches, 1, H, W), the likely size of the slopes at each pixel.
        """
        lengths = torch.linalg.vector_norm(steps, dim=2).square_()
        trust = (known / lengths).nan_to_num_(0, 0)
        errors = changes - _along(steps, self.mean)
        pulls = errors * trust
        surprises = pulls * errors
        correction = (pulls[:, None] @ steps).view_as(self.mean).mul_(weights)
        explained = surprises.sum(1, keepdim=True)
        correction = self.spectrum.filtered(correction, explained).mul_(weights)
        # Children share parts of their steps, so the correction's length is found by least squares.
        effects = _along(steps, correction)
        length = (pulls * effects).sum(1).div_(effects.square_().mul_(trust).sum(1))
        self.mean.addcmul_(correction, length.nan_to_num_(0, 0, 0).view(-1, 1, 1, 1))
        return surprises


def _along(steps: Tensor, slopes: Tensor) -> Tensor:
    return (slopes.view(len(steps), 1, -1) @ steps.mT)[:, 0]
