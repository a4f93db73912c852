"""Short digests that tell whether a run to be resumed still has the same inputs."""

import hashlib

from evo_attack.data.source import ImageSource
from evo_attack.randomness import private_global_generators

_SAMPLED = 16


def images_fingerprint(source: ImageSource) -> str:
    """Of every name and label, and the pixels of a sample spread through the images."""
    digest = hashlib.sha256(repr((source.shape, list(source.names))).encode())
    if source.labels is not None:
        digest.update(source.labels.numpy().tobytes())
    with private_global_generators(seed=0):
        digest.update(source.take(source.spread(_SAMPLED))[0].numpy().tobytes())
    return digest.hexdigest()[:16]
