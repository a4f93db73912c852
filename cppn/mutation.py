"""Growing, pruning and retuning every genome of a population at once."""

from dataclasses import astuple, dataclass

import torch
from torch import Generator, Tensor

from cppn.population import ACTIVATIONS, INPUTS, MAX_WEIGHT, UNUSED, Population

WEIGHT, GROW, PRUNE = range(3)
FEATURE_INPUTS = 4
"""How many nodes a grown node reads, beside the bias."""


@dataclass(frozen=True)
class Rates:
    """Probabilities: the first four per genome, the last two per weight and per node.

    The defaults are those of Nguyen, Yosinski and Clune (2015).
    """

    add_connection: float = 0.5
    delete_connection: float = 0.3
    add_node: float = 0.5
    delete_node: float = 0.2
    change_weight: float = 0.1
    change_activation: float = 0.1

    def __post_init__(self) -> None:
        if not all(0 <= rate <= 1 for rate in astuple(self)):
            raise ValueError(f"Each rate must lie in [0, 1]: {self}.")


def mutate(
    parents: Population, generator: Generator, rates: Rates | None = None, weight_step: float = 1.5
) -> Population:
    """One child per parent. A change for which a genome has no room is skipped.

    `weight_step` is the deviation of the normal step that a changed weight takes.
    """
    rates = rates or Rates()
    editor = _Editor(parents.to(parents.device), generator)
    editor.change_weights(rates.change_weight, weight_step)
    editor.change_activations(rates.change_activation)
    editor.delete_connection(rates.delete_connection)
    editor.delete_node(rates.delete_node)
    editor.add_node(rates.add_node)
    editor.add_connection(rates.add_connection)
    return editor.genomes


def nudge(
    parents: Population, generator: Generator, changes: Tensor, steps: Tensor, sharpness: Tensor
) -> Population:
    """One child per parent, which differs by one change that is as small as asked for.

    `mutate` makes many large changes at once, so that few children of a good parent are any good.

    Args:
        changes: (genomes,) `WEIGHT` moves one weight; `GROW` adds a node that reads a few others
            and feeds every output; `PRUNE` deletes a node. A genome with no room is pruned in
            place of growing, and one with no hidden node has a weight moved in place of that.
        steps: (genomes,) the deviation of a weight's move, or of a new node's weights out.
        sharpness: (genomes,) the deviation of a new node's weights in. More draws finer lines.
    """
    editor = _Editor(parents.to(parents.device), generator)
    changes, steps = changes[:, None], steps[:, None]
    grown = editor.add_feature(changes == GROW, steps, sharpness[:, None])
    pruned = editor.delete_node((changes != WEIGHT) & ~grown)
    editor.move_weight(~grown & ~pruned, steps)
    return editor.genomes


class _Editor:
    """Edits in place, by masks alone, so that a GPU never waits for the host."""

    def __init__(self, genomes: Population, generator: Generator) -> None:
        self.genomes, self.generator = genomes, generator
        self.slots = torch.arange(genomes.activation.shape[1], device=genomes.device)

    def change_weights(self, rate: float, step: float) -> None:
        weight = self.genomes.weight
        steps = torch.empty_like(weight).normal_(0, step, generator=self.generator)
        weight += steps * (self._uniform(*weight.shape) < rate)
        weight.clamp_(-MAX_WEIGHT, MAX_WEIGHT)

    def change_activations(self, rate: float) -> None:
        activation = self.genomes.activation
        changes = (self._uniform(*activation.shape) < rate) & (activation != UNUSED)
        activation.copy_(self._activations(*activation.shape).where(changes, activation))

    def delete_connection(self, rate: float) -> None:
        link, possible = self._choose(self.genomes.source != UNUSED)
        _put(self.genomes.source, link, UNUSED, possible & self._happens(rate))

    def move_weight(self, wanted: Tensor, step: Tensor) -> None:
        weight = self.genomes.weight
        link, possible = self._choose(self.genomes.source != UNUSED)
        moved = weight.gather(1, link) + step * self._normal(len(weight), 1)
        _put(weight, link, moved.clamp(-MAX_WEIGHT, MAX_WEIGHT), wanted & possible)

    def add_feature(self, wanted: Tensor, step: Tensor, sharpness: Tensor) -> Tensor:
        """A Gaussian node, which is near zero but for a band or a spot. Where one was added."""
        genomes, count, bias = self.genomes, len(self.genomes), INPUTS.index("bias")
        outputs = self.slots[len(INPUTS) : genomes.first_hidden].expand(count, -1)
        rank = genomes.rank.gather(1, outputs).amin(1, keepdim=True)
        readable = (genomes.activation != UNUSED) & (genomes.rank < rank) & (self.slots != bias)
        drawn, starts = self._uniform(*readable.shape).where(readable, -1).topk(FEATURE_INPUTS)
        starts = torch.cat([starts.where(drawn >= 0, UNUSED), torch.full_like(rank, bias)], 1)
        node, has_spare_node = self._choose(genomes.activation == UNUSED)
        sources = torch.cat([starts, node.expand_as(outputs)], 1)
        links, has_spare_links = self._first(genomes.source == UNUSED, sources.shape[1])
        happens = wanted & has_spare_node & has_spare_links
        genomes.rank.add_((genomes.rank >= rank) & happens)
        _put(genomes.rank, node, rank, happens)
        _put(genomes.activation, node, ACTIVATIONS.index("gaussian"), happens)
        spread = torch.cat([sharpness.expand_as(drawn), sharpness / 2, step.expand_as(outputs)], 1)
        weights = (spread * self._normal(*spread.shape)).clamp(-MAX_WEIGHT, MAX_WEIGHT)
        targets = torch.cat([node.expand_as(starts), outputs], 1)
        self._connect(links, sources, targets, weights, happens)
        return happens

    def delete_node(self, wanted: Tensor | float) -> Tensor:
        """From these genomes, or at this rate. Where one was deleted."""
        genomes = self.genomes
        hidden = (genomes.activation != UNUSED) & (self.slots >= genomes.first_hidden)
        node, possible = self._choose(hidden)
        happens = possible & (wanted if isinstance(wanted, Tensor) else self._happens(wanted))
        _put(genomes.activation, node, UNUSED, happens)
        touching = (genomes.source == node) | (genomes.target == node)
        genomes.source.masked_fill_(touching & happens, UNUSED)
        return happens

    def add_node(self, rate: float) -> None:
        """Split a connection. The way in has weight 1, and the way out the old weight."""
        genomes = self.genomes
        link, has_link = self._choose(genomes.source != UNUSED)
        spare_link, has_spare_link = self._choose(genomes.source == UNUSED)
        node, has_spare_node = self._choose(genomes.activation == UNUSED)
        happens = has_link & has_spare_link & has_spare_node & self._happens(rate)
        start, end = genomes.source.gather(1, link).clamp(min=0), genomes.target.gather(1, link)
        low, high = genomes.rank.gather(1, start), genomes.rank.gather(1, end)
        rank = low + 1 + (self._uniform(len(genomes), 1) * (high - low)).long()
        rank = rank.minimum(high)
        genomes.rank.add_((genomes.rank >= rank) & happens)
        _put(genomes.rank, node, rank, happens)
        _put(genomes.activation, node, self._activations(len(genomes), 1), happens)
        _put(genomes.source, link, node, happens)
        self._connect(spare_link, start, node, 1.0, happens)

    def add_connection(self, rate: float) -> None:
        genomes = self.genomes
        used, is_input = genomes.activation != UNUSED, self.slots < len(INPUTS)
        end, _ = self._choose(used & ~is_input)
        joined = (genomes.source != UNUSED) & (genomes.target == end)
        feeds_end = torch.zeros_like(genomes.rank).scatter_add_(
            1, genomes.source.clamp(min=0), joined.long()
        )
        may_lead = is_input | (self.slots >= genomes.first_hidden)
        earlier = genomes.rank < genomes.rank.gather(1, end)
        start, has_start = self._choose(used & may_lead & earlier & (feeds_end == 0))
        spare_link, has_spare_link = self._choose(genomes.source == UNUSED)
        weight = (2 * self._uniform(len(genomes), 1) - 1) * MAX_WEIGHT
        self._connect(
            spare_link, start, end, weight, has_start & has_spare_link & self._happens(rate)
        )

    def _connect(
        self, link: Tensor, start: Tensor, end: Tensor, weight: Tensor | float, happens: Tensor
    ) -> None:
        _put(self.genomes.source, link, start, happens)
        _put(self.genomes.target, link, end, happens)
        _put(self.genomes.weight, link, weight, happens)

    def _choose(self, allowed: Tensor) -> tuple[Tensor, Tensor]:
        """Per genome, as (genomes, 1): one allowed slot at random, and whether there is any."""
        counts = allowed.cumsum(1)
        total = counts[:, -1:]
        place = (self._uniform(len(allowed), 1) * total).long().minimum(total - 1)
        return torch.searchsorted(counts, place + 1), total > 0

    def _first(self, allowed: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Per genome: so many allowed slots, and whether there are enough."""
        counts = allowed.cumsum(1)
        numbers = torch.arange(1, count + 1, device=counts.device).repeat(len(counts), 1)
        slots = torch.searchsorted(counts, numbers).clamp(max=allowed.shape[1] - 1)
        return slots, counts[:, -1:] >= count

    def _happens(self, rate: float) -> Tensor:
        return self._uniform(len(self.genomes), 1) < rate

    def _activations(self, *shape: int) -> Tensor:
        return (self._uniform(*shape) * len(ACTIVATIONS)).long()

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.genomes.device)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.genomes.device)


def _put(array: Tensor, slot: Tensor, value: Tensor | float, happens: Tensor) -> None:
    array.scatter_(1, slot, torch.where(happens, value, array.gather(1, slot)))
