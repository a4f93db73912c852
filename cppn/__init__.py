"""Compositional pattern-producing networks: whole populations, mutated and drawn as batches."""

from cppn.files import GenomeError, from_json, load, save, to_json
from cppn.mutation import Rates, mutate
from cppn.population import ACTIVATIONS, Population
from cppn.rendering import render

__all__ = [
    "ACTIVATIONS",
    "GenomeError",
    "Population",
    "Rates",
    "from_json",
    "load",
    "mutate",
    "render",
    "save",
    "to_json",
]
