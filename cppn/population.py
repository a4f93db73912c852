"""Genomes of any topology, padded into parallel arrays."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

INPUTS = ("x", "y", "distance", "bias")
OUTPUTS = {1: ("grey",), 3: ("hue", "lightness", "saturation")}
ACTIVATIONS = ("sine", "sigmoid", "gaussian", "linear")
MAX_WEIGHT = 10.0
MAX_TILES = 64
UNUSED = -1

_ARRAYS = ("activation", "rank", "source", "target", "weight")


@dataclass(frozen=True, eq=False)
class Population:
    """Node slots hold the inputs, then the outputs, then the hidden nodes.

    Attributes:
        channels: 1 for grey or 3 for colour, which is also the number of outputs.
        activation: (genomes, nodes) indices into `ACTIVATIONS`; `UNUSED` for an empty slot.
        rank: (genomes, nodes). Connections only lead to higher ranks, so there is no cycle.
        source: (genomes, connections) node slots; `UNUSED` for an empty slot.
        target: (genomes, connections) node slots.
        weight: (genomes, connections) float32.
        tiles: Above 1, a genome draws half a tile, which is mirrored from left to right, and the
            picture has so many tiles a side.
    """

    channels: int
    activation: Tensor
    rank: Tensor
    source: Tensor
    target: Tensor
    weight: Tensor
    tiles: int = 1

    @classmethod
    def minimal(
        cls,
        count: int,
        channels: int,
        generator: Generator,
        max_hidden: int = 40,
        connections_per_node: int = 4,
    ) -> Population:
        """Random genomes with no hidden node, and every input connected to every output.

        They live on the generator's device, with room for so many nodes and connections.
        """
        if channels not in OUTPUTS:
            raise ValueError(f"channels must be 1 or 3, not {channels}.")
        device, inputs = generator.device, len(INPUTS)
        slots = torch.arange(inputs + channels + max_hidden, device=device)
        links = torch.arange(connections_per_node * (channels + max_hidden), device=device)
        kinds = torch.randint(
            len(ACTIVATIONS), (count, len(slots)), generator=generator, device=device
        )
        draws = torch.rand(count, len(links), generator=generator, device=device)
        # From a tenth of the full range to all of it: small weights draw soft shapes and colours,
        # and large ones fine stripes.
        spread = 0.1 ** torch.rand(count, 1, generator=generator, device=device)
        used = links < inputs * channels
        return cls(
            channels,
            activation=kinds.where(slots < inputs + channels, UNUSED),
            rank=slots.repeat(count, 1),
            source=(links % inputs).where(used, UNUSED).repeat(count, 1),
            target=(inputs + links // inputs).where(used, 0).repeat(count, 1),
            weight=(2 * draws - 1) * spread * MAX_WEIGHT,
        )

    @classmethod
    def soft(
        cls, count: int, channels: int, generator: Generator, max_hidden: int = 40
    ) -> Population:
        """Nearly flat pictures of middling lightness, with room for the nodes of `nudge`.

        Their outputs are sigmoids far from saturation, so that every small change shows.
        """
        genomes = cls.minimal(count, channels, generator, max_hidden, 5 + channels)
        genomes.activation[:, len(INPUTS) : genomes.first_hidden] = ACTIVATIONS.index("sigmoid")
        weights = genomes.weight[:, : len(INPUTS) * channels].view(count, channels, len(INPUTS))
        weights.normal_(0, 0.1, generator=generator)
        biases = weights[:, :, INPUTS.index("bias")].uniform_(0.1, 1.8, generator=generator)
        biases[:, channels // 2] = 1.1  # which draws a lightness of a half
        return genomes

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, index: Any) -> Population:
        """Some genomes, chosen as the rows of a tensor are. One index gives a population of one."""
        index = [index] if isinstance(index, int) else index
        return replace(self, **{name: getattr(self, name)[index] for name in _ARRAYS})

    def __setitem__(self, index: Any, genomes: Population) -> None:
        for name in _ARRAYS:
            getattr(self, name)[index] = getattr(genomes, name)

    def to(self, device: torch.device | str) -> Population:
        """A copy on that device."""
        arrays = {name: getattr(self, name).to(device, copy=True) for name in _ARRAYS}
        return replace(self, **arrays)

    def arrays(self) -> dict[str, Tensor]:
        """`Population(channels, **arrays, tiles=tiles)` is the same population."""
        return {name: getattr(self, name) for name in _ARRAYS}

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def first_hidden(self) -> int:
        return len(INPUTS) + self.channels

    @property
    def hidden_nodes(self) -> Tensor:
        """(genomes,) counts."""
        return (self.activation[:, self.first_hidden :] != UNUSED).sum(1)

    @property
    def connections(self) -> Tensor:
        """(genomes,) counts."""
        return (self.source != UNUSED).sum(1)
