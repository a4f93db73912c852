"""An estimate of the fitness's gradient, to which every answer adds, whether its child won or lost.

It is a Kalman filter that keeps no covariance. In its place stands a prior of where and at which
frequencies the estimate is still wrong, which is itself learned from the errors.
"""

import torch
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from evo_attack.evolve.search import PerSearch
from evo_attack.proposals.strokes import band_edges

COLOUR_PRIOR = 0.4
"""The power of differences between the channels, beside that of their mean."""
KNEE = 0.05
"""Cycles per pixel. Above it the prior's power falls as one over the frequency."""
PSEUDO_COUNT = 10
MOST_SURPRISE = 10
RELAXING = 0.97
"""An exponent. A band that has lost its power gets no more lessons, so it must drift back."""


class Slopes(PerSearch):
    """Each search has its own estimate, and all share the prior's spectrum.

    Attributes:
        mean: (searches, C, H, W) the change in fitness for each level.
        usual_error: (searches,) a running mean of the squared errors, in units of the prior.
    """

    per_search = ("mean", "usual_error")

    def __init__(self, originals: Tensor) -> None:
        searches, channels, height, width = originals.shape
        device, self._lessons = originals.device, 0
        self.mean = torch.zeros_like(originals, dtype=torch.float32)
        self.usual_error = self.mean.new_zeros(searches)
        down, across = (
            fftfreq(height, device="cpu").to(device),
            rfftfreq(width, device="cpu").to(device),
        )
        across = across.repeat_interleave(2).repeat(height)  # a real and an imaginary part each
        frequency = torch.hypot(down.repeat_interleave(len(across) // height), across)
        edges = band_edges(max(height, width))
        bands = (frequency[..., None] > torch.tensor(edges[1:-1], device=device)).sum(1)
        # The first of each pair is for the channels' mean, and the second for what they differ by.
        self._bands = torch.stack([bands, bands + len(edges)])
        self._shape_of_bands = 1 / (frequency + KNEE)
        self._powers = torch.tensor([1, COLOUR_PRIOR], device=device).repeat_interleave(len(edges))
        # A real transform leaves out the mirror image of every column but the first.
        weights = (1 + (across > 0)) * self._shape_of_bands
        weights = torch.stack([channels * weights, weights]).view(-1, 1)
        self._into_bands = torch.eye(2 * len(edges), device=device)[self._bands.flatten()] * weights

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
        correction = self._filtered(correction, surprises.sum(1)).mul_(weights)
        # Children share parts of their steps, so the correction's length is found by least squares.
        effects = _along(steps, correction)
        length = (pulls * effects).sum(1).div_(effects.square_().mul_(trust).sum(1))
        self.mean.addcmul_(correction, length.nan_to_num_(0, 0, 0).view(-1, 1, 1, 1))
        return surprises

    def _filtered(self, correction: Tensor, explained: Tensor) -> Tensor:
        """Weighted by the prior's spectrum, which it first teaches."""
        # As rows of real numbers, since complex arithmetic is several times slower.
        spectrum = rfft2(correction).contiguous()
        colour = torch.view_as_real(spectrum).flatten(2)
        grey = colour.mean(1, keepdim=True)
        power = torch.cat([grey.square(), colour.sub_(grey).square().sum(1, keepdim=True)], 1)
        self._learn_spectrum((power.flatten(1) @ self._into_bands).mul_(self._powers), explained)
        for_grey, for_colour = self._powers[self._bands].mul_(self._shape_of_bands)
        colour.mul_(for_colour).addcmul_(grey, for_grey)
        return irfft2(spectrum, correction.shape[2:])

    def _learn_spectrum(self, by_band: Tensor, explained: Tensor) -> None:
        """A band gains power if the errors were large where it had a large share of the steps."""
        expected = by_band.sum(1)
        error = explained.square().div_(expected).nan_to_num_(0, 0)
        shares = by_band.div_(expected[:, None]).nan_to_num_(0)
        surprise = (error / self.usual_error).nan_to_num_(1, 1).clamp_(max=MOST_SURPRISE)
        found, usual = surprise @ shares, shares.sum(0)
        # Among many searches, what all bands share is the passing of time and no lesson.
        common = (found.sum() + PSEUDO_COUNT) / (usual.sum() + PSEUDO_COUNT)
        self._powers *= found.div_(common).add_(PSEUDO_COUNT).div_(usual.add_(PSEUDO_COUNT))
        self._powers.div_(self._powers.amax()).pow_(RELAXING).clamp_(min=1e-4)
        self._lessons += 1
        self.usual_error.lerp_(error, max(0.1, 1 / self._lessons))


def _along(steps: Tensor, slopes: Tensor) -> Tensor:
    return (slopes.view(len(steps), 1, -1) @ steps.mT)[:, 0]
