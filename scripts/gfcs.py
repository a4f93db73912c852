"""GFCS (Lord, Mueller and Bertinetto 2022), written from its description. It sends floats."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEP = 2.0
CLEAN_AND_CONFIRMING = 2


def queries_to_fool(
    victim: nn.Module,
    surrogates: Sequence[nn.Module],
    image: Tensor,
    label: int,
    eps: float,
    budget: int,
) -> float:
    """For one (1, C, H, W) image in [0, 1], counted as we count ours. Infinite if it fails."""

    @torch.no_grad()
    def ask(candidate: Tensor) -> tuple[float, int]:
        scores = victim(candidate)[0]
        rival = int(
            scores.index_fill(0, torch.tensor(label).to(scores.device), -torch.inf).argmax()
        )
        return float(scores[rival] - scores[label]), rival

    current, (margin, rival) = image, ask(image)
    queries, untried = CLEAN_AND_CONFIRMING, list(surrogates)
    while True:
        choices = untried or list(surrogates)
        surrogate, point = choices[int(torch.randint(len(choices), ()))], current.clone()
        scores = surrogate(point.requires_grad_())[0]
        if untried:
            untried.remove(surrogate)
            objective = scores[rival] - scores[label]
        else:
            objective = scores @ (2 * torch.rand_like(scores) - 1)
        direction = F.normalize(torch.autograd.grad(objective, point)[0].flatten(), dim=0)
        for step in (STEP, -STEP):
            if queries >= budget:
                return torch.inf
            change = current - image + step * direction.view_as(image)
            candidate = (image + change * min(1, eps / float(change.norm()))).clamp(0, 1)
            answer, queries = ask(candidate), queries + 1
            if answer[0] > 0:
                return queries
            if answer[0] > margin:
                current, (margin, rival), untried = candidate, answer, list(surrogates)
                break
