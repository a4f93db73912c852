"""The step and the projection that the L-infinity attacks and training share, on [0, 1] floats."""

from torch import Generator, Tensor

from evo_attack.evolve.operators import uniform


def project(images: Tensor, originals: Tensor, eps: float) -> Tensor:
    return images.clamp(originals - eps, originals + eps).clamp_(0, 1)


def random_start(originals: Tensor, eps: float, generator: Generator) -> Tensor:
    return (originals + eps * (2 * uniform(generator, *originals.shape) - 1)).clamp_(0, 1)


def sign_step(
    images: Tensor, gradient: Tensor, size: float, originals: Tensor, eps: float
) -> Tensor:
    return project(images.add(gradient.sign(), alpha=size), originals, eps)
