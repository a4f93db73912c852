"""Train a demo network, and write its weights and test images into the package.

    python scripts/train_demo_models.py cifar10 cifar10-train.npz cifar10-test.npz

Each .npz holds `images` (uint8, channels last or absent) and `labels`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from evo_attack.models.demo_networks import DEMOS

ASSETS = Path(__file__).parent.parent / "evo_attack" / "assets"
SHIPPED_IMAGES = 300
BATCH_SIZE = 128
EPOCHS = {"cifar10": 12, "mnist": 8}


def read(path: Path) -> tuple[Tensor, Tensor]:
    arrays = np.load(path)
    images = torch.from_numpy(arrays["images"])
    images = images.reshape(*images.shape[:3], -1).permute(0, 3, 1, 2)
    return images, torch.from_numpy(arrays["labels"]).long()


def augment(images: Tensor, mirror: bool) -> Tensor:
    height, width = images.shape[2:]
    top, left = torch.randint(5, (2,)).tolist()
    images = F.pad(images, (2, 2, 2, 2), "reflect")[:, :, top : top + height, left : left + width]
    if mirror:
        images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)
    return images.contiguous(memory_format=torch.channels_last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=DEMOS)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    arguments = parser.parse_args()
    name = arguments.name
    images, labels = read(arguments.train)
    test_images, test_labels = read(arguments.test)

    torch.manual_seed(0)
    network = DEMOS[name][0]().to(memory_format=torch.channels_last)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    steps = EPOCHS[name] * -(-len(images) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
    for epoch in range(EPOCHS[name]):
        network.train()
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            scores = network(augment(images[batch] / 255, mirror=name == "cifar10"))
            optimiser.zero_grad()
            F.cross_entropy(scores, labels[batch]).backward()
            optimiser.step()
            schedule.step()
        network.eval()
        with torch.no_grad():
            predicted = torch.cat([network(x / 255).argmax(1) for x in test_images.split(256)])
        print(f"epoch {epoch + 1}: {(predicted == test_labels).float().mean():.2%}", flush=True)

    weights = {key: value.contiguous() for key, value in network.state_dict().items()}
    save_file(weights, ASSETS / f"{name}.safetensors")
    np.savez_compressed(
        ASSETS / f"{name}.npz",
        images=test_images[:SHIPPED_IMAGES].permute(0, 2, 3, 1).numpy(),
        labels=test_labels[:SHIPPED_IMAGES].numpy(),
    )


if __name__ == "__main__":
    main()
