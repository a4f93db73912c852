"""Images that have a name: the demo's, and torchvision's MNIST and CIFAR-10."""

from pathlib import Path

import numpy as np
import torch

from evo_attack.errors import InputError, described, require_choice

_TORCHVISION = {"mnist": "MNIST", "cifar10": "CIFAR10"}


def demo_archive(name: str) -> Path:
    require_choice("The demo images", name, ("cifar10", "mnist"))
    return Path(__file__).parents[1] / "assets" / f"{name}.npz"


def torchvision_arrays(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Downloaded into torch's cache on first use."""
    from torchvision import datasets

    choices = [f"{stem}-{part}" for stem in _TORCHVISION for part in ("train", "test")]
    require_choice("The torchvision images", name, choices)
    stem, _, part = name.partition("-")
    root = Path(torch.hub.get_dir()) / "datasets"
    try:
        dataset = getattr(datasets, _TORCHVISION[stem])(root, train=part == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot fetch {name} into {root} ({described(error)})") from error
    return np.asarray(dataset.data), np.asarray(dataset.targets)
