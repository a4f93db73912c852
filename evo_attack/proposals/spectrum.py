"""At which frequencies and in which colours an estimate of the slopes is still wrong."""

import torch
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from evo_attack.proposals.rounds import InRounds
from evo_attack.proposals.strokes import band_edges

COLOUR_PRIOR = 0.4
"""The power of differences between the channels, beside that of their mean."""
KNEE = 0.05
"""Cycles per pixel. Above it the prior's power falls as one over the frequency."""
PSEUDO_COUNT = 10
MOST_SURPRISE = 10
RELAXING = 0.97
"""An exponent. A band that has lost its power gets no more lessons, so it must drift back."""


class Spectrum(InRounds):
    """A prior that all searches share, and that is learned from their errors.

    Attributes:
        usual_error: (searches, 1) a running mean of the squared errors, in units of the prior.
    """

    per_search = ("usual_error",)

    def __init__(self, originals: Tensor) -> None:
        super().__init__()
        (searches, channels, height, width), device = originals.shape, originals.device
        self.usual_error = torch.zeros(searches, 1, device=device)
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
        self._filter = self._powers[self._bands].mul_(self._shape_of_bands)

    def filtered(self, correction: Tensor, explained: Tensor) -> Tensor:
        """Weighted by the prior, which it teaches with the (searches, 1) errors behind it."""
        # As rows of real numbers, since complex arithmetic is several times slower.
        spectrum = rfft2(correction).contiguous()
        colour = torch.view_as_real(spectrum).flatten(2)
        grey = colour.mean(1, keepdim=True)
        power = torch.cat([grey.square(), colour.sub_(grey).square().sum(1, keepdim=True)], 1)
        self._note((power.flatten(1) @ self._into_bands)[:, None], explained)
        for_grey, for_colour = self._filter
        colour.mul_(for_colour).addcmul_(grey, for_grey)
        return irfft2(spectrum, correction.shape[2:])

    def _learn_round(self, generations: int, /, *lessons: Tensor) -> None:
        """A band gains power if the errors were large where it had a large share of the steps."""
        by_band, explained = lessons[0] * self._powers, lessons[1]
        expected = by_band.sum(2)
        error = explained.square().div_(expected).nan_to_num_(0, 0)
        shares = by_band.div_(expected[..., None]).nan_to_num_(0).flatten(0, 1)
        surprise = (error / self.usual_error).nan_to_num_(1, 1).clamp_(max=MOST_SURPRISE)
        found, usual = surprise.flatten() @ shares, shares.sum(0)
        # Among many searches, what all bands share is the passing of time and no lesson.
        common = (found.sum() + PSEUDO_COUNT) / (usual.sum() + PSEUDO_COUNT)
        self._powers *= found.div_(common).add_(PSEUDO_COUNT).div_(usual.add_(PSEUDO_COUNT))
        # A round of many answers moves the powers no further than one generation's would.
        answers = len(shares) / shares.shape[1]
        steps = (answers + PSEUDO_COUNT * generations) / (answers + PSEUDO_COUNT)
        self._powers.div_(self._powers.amax()).pow_(RELAXING**steps).clamp_(min=1e-4)
        self._filter = self._powers[self._bands].mul_(self._shape_of_bands)
        rate = 1 - (1 - max(0.1, 1 / self._taught)) ** generations
        self.usual_error.lerp_(error.mean(1, keepdim=True), rate)
