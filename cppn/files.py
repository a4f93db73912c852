"""One genome as JSON."""

import json
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import torch

from cppn.population import ACTIVATIONS, INPUTS, MAX_TILES, MAX_WEIGHT, OUTPUTS, UNUSED, Population

FORMATS = (1, 2)
"""The second adds `tiles`, which a reader of the first would ignore."""
MAX_NODES = 1024
MAX_BYTES = 2**22
_SPARE_NODES = 40


class GenomeError(ValueError):
    """A genome that cannot be read, and why."""


def to_json(genome: Population) -> str:
    """From a population of one, such as `population[3]`."""
    if len(genome) != 1:
        raise ValueError(f"A file holds one genome, not {len(genome)}.")
    kinds = genome.activation[0].tolist()
    hidden = [slot for slot in range(genome.first_hidden, len(kinds)) if kinds[slot] != UNUSED]
    names = dict(enumerate(INPUTS + OUTPUTS[genome.channels]))
    names |= {slot: f"h{number}" for number, slot in enumerate(hidden)}
    links = zip(
        *(array[0].tolist() for array in (genome.source, genome.target, genome.weight)), strict=True
    )
    record = {
        **({"format": 2, "tiles": genome.tiles} if genome.tiles > 1 else {"format": 1}),
        "channels": genome.channels,
        "nodes": {
            name: ACTIVATIONS[kinds[slot]] for slot, name in names.items() if name not in INPUTS
        },
        "connections": [
            {"from": names[source], "to": names[target], "weight": weight}
            for source, target, weight in links
            if source != UNUSED
        ],
    }
    return json.dumps(record, indent=1) + "\n"


def from_json(text: str) -> Population:
    """A population of one on the CPU, with room to grow."""
    try:
        return _build(json.loads(text))
    except json.JSONDecodeError as error:
        raise GenomeError(f"It is not JSON: {error}.") from error
    except CycleError as error:
        raise GenomeError(f"Its connections form a cycle: {error.args[1]}.") from error
    except KeyError as error:
        raise GenomeError(f"{error} is missing.") from error
    except (TypeError, AttributeError, RecursionError) as error:
        raise GenomeError(f"It is not laid out as a genome: {error}.") from error


def save(genome: Population, path: str | Path) -> None:
    Path(path).write_text(to_json(genome), encoding="utf-8")


def load(path: str | Path) -> Population:
    path = Path(path)
    try:
        _require(path.stat().st_size <= MAX_BYTES, f"It is larger than {MAX_BYTES >> 20} MB.")
        return from_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise GenomeError(f"Cannot read the genome {path}. {error}") from error


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise GenomeError(fault)


def _build(record: Any) -> Population:
    _require(record["format"] in FORMATS, f"It has format {record['format']!r}, not 1 or 2.")
    _require(record["format"] == 1 or "tiles" in record, "It has format 2, but no tiles.")
    tiles = record.get("tiles", 1)
    _require(tiles in range(1, MAX_TILES + 1), f"tiles must be a whole number, 1 to {MAX_TILES}.")
    _require(record["channels"] in OUTPUTS, "channels must be 1 or 3.")
    channels, nodes, links = int(record["channels"]), record["nodes"], record["connections"]
    _require(len(nodes) <= MAX_NODES, f"It has more than {MAX_NODES} nodes.")
    outputs = OUTPUTS[channels]
    names = [*INPUTS, *outputs, *(name for name in nodes if name not in outputs)]
    slots = {name: slot for slot, name in enumerate(names)}
    _require(len(slots) == len(names), "A hidden node has the name of an input.")
    for kind in nodes.values():
        _require(kind in ACTIVATIONS, f"{kind!r} is not one of {', '.join(ACTIVATIONS)}.")

    graph: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(names, ()))
    for link in links:
        start, end, weight = link["from"], link["to"], link["weight"]
        _require(
            start in slots and end in nodes, f"No connection can lead from {start!r} to {end!r}."
        )
        _require(
            isinstance(weight, int | float) and abs(weight) <= MAX_WEIGHT,
            f"The weight {weight!r} is not a number within ±{MAX_WEIGHT:g}.",
        )
        graph.add(end, start)
    rank = {name: place for place, name in enumerate(graph.static_order())}

    def padded(values: list[Any], filler: float, spare: int) -> torch.Tensor:
        dtype = torch.float32 if isinstance(filler, float) else torch.int64
        return torch.tensor([values + [filler] * spare], dtype=dtype, device="cpu")

    kinds = [0] * len(INPUTS) + [ACTIVATIONS.index(nodes[name]) for name in names[len(INPUTS) :]]
    return Population(
        channels,
        padded(kinds, UNUSED, _SPARE_NODES),
        padded([rank[name] for name in names], 0, _SPARE_NODES),
        padded([slots[link["from"]] for link in links], UNUSED, 4 * _SPARE_NODES),
        padded([slots[link["to"]] for link in links], 0, 4 * _SPARE_NODES),
        padded([link["weight"] for link in links], 0.0, 4 * _SPARE_NODES),
        int(tiles),
    )
