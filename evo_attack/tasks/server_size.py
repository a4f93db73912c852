"""The size to which a server brings its images. Sent at that size, a change arrives unblurred.

A chequerboard of single pixels in the middle of an image passes where nothing is resampled. In an
image one pixel larger, the server's pixels fall halfway between those sent, and average it away.
"""

import torch
from torch import Tensor

from evo_attack.data.image_format import ImageFormat
from evo_attack.data.pictures import fitted, to_picture
from evo_attack.errors import ModelError, QueriesExhausted
from evo_attack.oracle.counting import Oracle

USUAL_SIDES = (
    224, 256, 232, 299, 384, 32, 28, 64, 128, 150, 180, 160, 235, 236, 248, 255, 240, 260, 288, 300,
    320, 342, 380, 448, 512, 192, 200, 96, 48, 36,
)  # fmt: skip
LEVELS = 48
_HIDDEN = -16
LEAST_EFFECT = 0.05
STAGES = ((1, 2), (6, 4))
"""So many images, and the ratio that they must show. The first stage only saves queries."""


def own_side(oracle: Oracle, images: Tensor, confidence: Tensor) -> int | None:
    """None if it is none of the usual, the server resizes nothing, or it shows no scores."""
    sent = images.shape[2:] if images.shape[2] == images.shape[3] else ()
    # The least certain answers move most, also where scores are rounded.
    images = images[confidence[:8].argsort()]
    try:
        for side in dict.fromkeys([*sent, *USUAL_SIDES]):
            if all(_passes_only_at(side, oracle, images[:count], ratio) for count, ratio in STAGES):
                return side
    except ModelError, QueriesExhausted:  # the first if it takes one size alone
        pass
    return None


def _passes_only_at(side: int, oracle: Oracle, images: Tensor, ratio: float) -> bool:
    effect = _effect(side, oracle, images)
    # A network that takes any size may favour even ones, but it sees the pattern at twice the size.
    others = (_effect(other, oracle, images) for other in (side + 1, 2 * side))
    return effect > LEAST_EFFECT and all(effect > ratio * other for other in others)


def _effect(side: int, oracle: Oracle, images: Tensor) -> float:
    """How far the chequerboard moves the log-odds of each image's leading classes."""
    shape = (images.shape[1], side, side)
    plain = torch.stack([fitted(to_picture(image), shape, ImageFormat()) for image in images])
    plain, steps = plain.clamp(LEVELS, 255 - LEVELS), torch.arange(side, device="cpu")
    line = (1 - 2 * (steps % 2)) * ((steps - side / 2).abs() < side / 6)
    both = torch.cat([plain, (plain + LEVELS * line[:, None] * line).byte()])
    oracle.open(1, len(both))
    before, after = oracle.ask(both.to(oracle.device)).log_probabilities.exp().logit(1e-7).chunk(2)
    # Hidden classes would jump as they come into view.
    leading = before.minimum(after).topk(3 if before.shape[1] > 2 else 1).indices
    changes = (after - before).abs().where(before.minimum(after) > _HIDDEN, 0)
    return float(changes.gather(1, leading).mean())
