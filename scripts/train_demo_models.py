"""Train a demo network, and write its weights and test images into the package.

python scripts/train_demo_models.py cifar10 torchvision:cifar10-train torchvision:cifar10-test
"""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from cyclopts import run
from safetensors.torch import save_file

import evo_attack as ea
from evo_attack.models.demo_networks import DEMOS

ASSETS = Path(__file__).parent.parent / "evo_attack" / "assets"
SHIPPED_IMAGES = 300
TRAINING = {
    "cifar10": ea.Training(
        "plain", epochs=10, weight_decay=0.05, shift=2, mirror=True, judging_steps=1, final_images=0
    ),
    "mnist": ea.Training(
        "plain", epochs=8, weight_decay=0.05, shift=2, judging_steps=1, final_images=0
    ),
}


def main(name: Literal["cifar10", "mnist"], train: str, test: str, /) -> None:
    torch.manual_seed(0)
    model = ea.train(DEMOS[name][0](), train, None, TRAINING[name]).model
    print(f"Test accuracy: {ea.attack(model, test, budget=1).summary()['clean_accuracy']:.2%}")
    save_file(model.network.state_dict(), ASSETS / f"{name}.safetensors")
    images, labels = ea.load_images(test, first=SHIPPED_IMAGES)
    np.savez_compressed(ASSETS / f"{name}.npz", images=images.permute(0, 2, 3, 1), labels=labels)


if __name__ == "__main__":
    run(main)
