"""Drawing a whole population at once.

All genomes are laid out as one graph, with a row of pixel values per node, sorted by depth and
activation. A depth then takes one sparse product, whatever the topologies, and no padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from cppn.population import ACTIVATIONS, INPUTS, UNUSED, Population

MAX_SIDE = 16384

# Each writes to `out`, and may destroy the sums.
_ACTIVATE: dict[str, Callable[[Tensor, Tensor], object]] = {
    "sine": lambda sums, out: torch.sin(sums, out=out),
    "sigmoid": lambda sums, out: torch.sigmoid(sums.clamp_(min=-30), out=out).mul_(2).sub_(1),
    # The bound keeps the result clear of denormal numbers, on which CPUs are very slow.
    "gaussian": lambda sums, out: torch.exp(sums.square_().clamp_(max=30).neg_(), out=out),
    "linear": lambda sums, out: torch.clamp(sums, -1, 1, out=out),
}


@dataclass(frozen=True)
class _Layer:
    """The nodes of one depth: their connections, and how many have each activation."""

    sources: Tensor
    weights: Tensor
    offsets: Tensor
    counts: list[int]


def render(
    population: Population, height: int, width: int, *, working_values: int | None = None
) -> Tensor:
    """uint8 (genomes, channels, height, width) pictures, on the population's device.

    x and y run from -1 to 1 across the picture, or across half a tile, so every size shows the
    same pattern. `working_values` bounds the node values held at once: it is drawn in pieces.
    """
    if not (0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE):
        raise ValueError(f"A picture's sides run from 1 to {MAX_SIDE}, not {height}x{width}.")
    device, tiles = population.device, population.tiles
    x, columns = _coordinates(width, tiles, tiles > 1, device)
    y, lines = _coordinates(height, tiles, False, device)
    shape, pixels = (len(population), population.channels), len(y) * len(x)
    pictures = torch.empty((*shape, pixels), dtype=torch.uint8, device=device)
    if len(population):
        layers, output_rows, rows = _lay_out(population)
        working_values = working_values or (2**21 if device.type == "cpu" else 2**29)
        step = max(64, working_values // rows // 64 * 64)
        memory = torch.empty(rows * min(step, pixels), device=device)  # fresh pages are slow
        for start in range(0, pixels, step):
            places = torch.arange(start, min(start + step, pixels), device=device)
            values = memory[: rows * len(places)].view(rows, -1)
            _evaluate(layers, _inputs(x[places % len(x)], y[places // len(x)]), values)
            outputs = values.index_select(0, output_rows).view(*shape, -1).abs_()
            colours = outputs if population.channels == 1 else _rgb_from_hls(outputs)
            pictures[:, :, start : start + step] = colours.mul_(255).round_()
    pictures = pictures.view(*shape, len(y), len(x))
    return pictures[..., columns].index_select(2, lines) if tiles > 1 else pictures


def _coordinates(
    side: int, tiles: int, mirrored: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Along one axis: the different coordinates, each drawn once, and every pixel's among them."""
    half_pixels = (2 * torch.arange(side, device="cpu") + 1) * tiles % (2 * side)
    if mirrored:
        half_pixels = 2 * (side - (half_pixels - side).abs())
    different, places = half_pixels.unique(return_inverse=True)
    return (different / side - 1).to(device), places.to(device)


def _inputs(x: Tensor, y: Tensor) -> Tensor:
    return torch.stack([x, y, (x * x + y * y).sqrt(), torch.ones_like(x)])


def _evaluate(layers: list[_Layer], inputs: Tensor, values: Tensor) -> None:
    values[: len(INPUTS)] = inputs
    done = len(INPUTS)
    for layer in layers:
        sums = F.embedding_bag(
            layer.sources, values, layer.offsets, mode="sum", per_sample_weights=layer.weights
        )
        for name, part in zip(ACTIVATIONS, sums.split(layer.counts), strict=True):
            if len(part):
                _ACTIVATE[name](part, values[done : done + len(part)])
                done += len(part)


def _rgb_from_hls(hls: Tensor) -> Tensor:
    hue, lightness, saturation = hls.split(1, dim=1)
    reach = saturation * lightness.minimum(1 - lightness)
    # A channel is full within 2 twelfths of its own hue, and empty beyond 4.
    own_hue = torch.arange(3, device=hls.device)[:, None] * 4.0
    from_opposite = (12 * hue - own_hue).abs_().sub_(6).abs_()
    return from_opposite.sub_(3).clamp_(-1, 1).mul_(reach).add_(lightness)


def _lay_out(population: Population) -> tuple[list[_Layer], Tensor, int]:
    """The layers, the rows of the outputs, and the number of rows.

    They are worked out on the host, since nearly every step would wait for a device.
    """
    genomes, slots = population.activation.shape
    device, kinds, links = torch.device("cpu"), len(ACTIVATIONS), population.source.shape[1]
    wiring = torch.cat([population.activation, population.source, population.target], 1).cpu()
    activation, sources, targets = wiring.split([slots, links, links], 1)
    slot = torch.arange(slots, device=device).repeat(genomes)
    is_output = (slot >= len(INPUTS)) & (slot < population.first_hidden)
    genome, link = (sources != UNUSED).nonzero().T
    source = genome * slots + sources[genome, link]
    target = genome * slots + targets[genome, link]

    # Depth is counted back from the outputs, which leaves out the nodes that reach none.
    depth = torch.where(is_output, 1.0, -torch.inf)
    while True:
        deeper = depth.scatter_reduce(0, source, depth.index_select(0, target).add_(1), "amax")
        if torch.equal(deeper, depth):
            break
        depth = deeper
        if depth.max() > slots:
            raise ValueError("A genome has a cycle.")
    depth = depth.clamp_(min=0).long()

    nodes = ((depth > 0) & (slot >= len(INPUTS))).nonzero()[:, 0]
    group = (depth[nodes].max() - depth[nodes]) * kinds + activation.flatten()[nodes]
    row = slot.clone()  # the inputs share the first rows
    row[nodes[group.argsort(stable=True)]] = len(INPUTS) + torch.arange(len(nodes), device=device)
    rows = len(INPUTS) + len(nodes)

    needed = (depth[target] > 0).nonzero()[:, 0]
    into, order = row[target[needed]].sort(stable=True)
    sources = row[source[needed[order]]].to(population.device)
    places = (genome * links + link)[needed[order]].to(population.device)
    weights = population.weight.flatten()[places]
    offsets = torch.searchsorted(into, torch.arange(rows + 1, device=device))

    counts = group.bincount().tolist()
    counts += [0] * (-len(counts) % kinds)
    per_layer = [counts[start : start + kinds] for start in range(0, len(counts), kinds)]
    row_bounds = list(accumulate(map(sum, per_layer), initial=len(INPUTS)))
    link_bounds = offsets[row_bounds].tolist()
    layers, offsets = [], offsets.to(population.device)
    for number, layer_counts in enumerate(per_layer):
        own = slice(*link_bounds[number : number + 2])
        starts = offsets[row_bounds[number] : row_bounds[number + 1]] - own.start
        layers.append(_Layer(sources[own], weights[own], starts, layer_counts))
    return layers, row[is_output].to(population.device), rows
