"""Compositional pattern-producing networks: whole populations, mutated and drawn as batches."""

from cppn.files import GenomeError, from_json, load, save, to_json
from cppn.mutation import GROW, PRUNE, WEIGHT, Rates, mutate, nudge
from cppn.population import ACTIVATIONS, Population
from cppn.rendering import render

__all__ = [
    "ACTIVATIONS",
    "GROW",
    "PRUNE",
    "WEIGHT",
    "GenomeError",
    "Population",
    "Rates",
    "from_json",
    "load",
    "mutate",
    "nudge",
    "render",
    "save",
    "to_json",
]
