"""Short digests that tell whether a run to be resumed still has the same inputs."""

import hashlib

import torch

from evo_attack.data.source import ImageSource
from evo_attack.randomness import private_global_generators

_SAMPLED = 16


def images_fingerprint(source: ImageSource) -> str:
    """Of every name and label, and the pixels of a sample spread through the images."""
    digest = hashlib.sha256(repr((source.shape, list(source.names))).encode())
    if source.labels is not None:
        digest.update(source.labels.numpy().tobytes())
    sample = torch.linspace(0, len(source) - 1, _SAMPLED, device="cpu").long().unique()
    with private_global_generators(seed=0):
        digest.update(source.take(sample.tolist())[0].numpy().tobytes())
    return digest.hexdigest()[:16]
