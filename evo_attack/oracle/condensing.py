"""A wide answer cut down to what a search uses, so that the journal need keep no more.

The top classes and one more keep their numbers. The others share one, which keeps their total.
A search always sees this form, so a replayed answer leads it exactly where the first one did.
"""

import math

import torch
from torch import Tensor

from evo_attack.oracle.answers import are_shares

TOP = 5
FEW_CLASSES = 16
"""Answers of up to so many numbers are kept whole."""


def condensed(outputs: Tensor, focus: Tensor, count: int) -> Tensor:
    """Per row: the kept numbers, the shared one, and the bits of the kept classes' indices.

    `count` top classes are kept. It must be odd, so that the indices fill whole doubles.
    """
    top, classes = outputs.topk(count)
    others = outputs.shape[1] - count - (classes != focus[:, None]).all(1, keepdim=True).int()
    classes = torch.cat([classes, focus[:, None]], 1)
    mean = outputs.scatter(1, classes, 0).sum(1, keepdim=True) / others
    soft_mean = outputs.scatter(1, classes, -math.inf).logsumexp(1, keepdim=True) - others.log()
    shared = mean.where(are_shares(outputs)[:, None], soft_mean).minimum(top[:, -1:])
    return torch.cat([outputs.gather(1, classes), shared, classes.int().view(outputs.dtype)], 1)


def expanded(rows: Tensor, columns: int, count: int) -> Tensor:
    kept, shared, classes = rows.tensor_split([count + 1, count + 2], 1)
    classes = classes.clone(memory_format=torch.contiguous_format).view(torch.int32)
    return shared.repeat(1, columns).scatter_(1, classes.long(), kept)
