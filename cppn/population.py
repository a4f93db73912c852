"""Genomes of any topology, padded into parallel arrays."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

INPUTS = ("x", "y", "distance", "bias")
OUTPUTS = {1: ("grey",), 3: ("hue", "lightness", "saturation")}
ACTIVATIONS = ("sine", "sigmoid", "gaussian", "linear")
MAX_WEIGHT = 10.0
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
    """

    channels: int
    activation: Tensor
    rank: Tensor
    source: Tensor
    target: Tensor
    weight: Tensor

    @classmethod
    def minimal(
        cls, count: int, channels: int, generator: Generator, max_hidden: int = 40
    ) -> "Population":
        """Random genomes with no hidden node, and every input connected to every output.

        They live on the generator's device, with room for four connections per node.
        """
        if channels not in OUTPUTS:
            raise ValueError(f"channels must be 1 or 3, not {channels}.")
        device, inputs = generator.device, len(INPUTS)
        slots = torch.arange(inputs + channels + max_hidden, device=device)
        links = torch.arange(4 * (channels + max_hidden), device=device)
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

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, index: Any) -> "Population":
        """Some genomes, chosen as the rows of a tensor are. One index gives a population of one."""
        index = [index] if isinstance(index, int) else index
        return Population(self.channels, *(getattr(self, name)[index] for name in _ARRAYS))

    def __setitem__(self, index: Any, genomes: "Population") -> None:
        for name in _ARRAYS:
            getattr(self, name)[index] = getattr(genomes, name)

    def to(self, device: torch.device | str) -> "Population":
        """A copy on that device."""
        arrays = (getattr(self, name).to(device, copy=True) for name in _ARRAYS)
        return Population(self.channels, *arrays)

    def arrays(self) -> dict[str, Tensor]:
        """`Population(channels, **arrays)` is the same population."""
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
