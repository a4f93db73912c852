"""How much weaker each search is behind a server that resizes and crops what it gets.

python scripts/benchmark_resizing.py MODEL IMAGES --first 100 --l2 0.5 --patch 4
"""

import torch.nn.functional as F
from benchmarking import print_table
from cyclopts import run
from torch import Tensor
from torchvision.transforms.functional import center_crop

import evo_attack as ea
from evo_attack.models.session import open_session

CROP = 0.875
"""ImageNet's rule: resize to 256, and keep the middle 224."""


def resized(images: Tensor, side: int) -> Tensor:
    scaled = F.interpolate(images.float(), side, mode="bilinear", antialias=True)
    return scaled.round().clamp(0, 255).byte()


def main(
    model: str,
    images: str,
    /,
    *,
    first: int = 100,
    budget: int = 300,
    linf: str = "4/255",
    l2: float = 0.5,
    patch: int = 4,
    pixels: int = 3,
    scales: tuple[float, ...] = (1, 3),
    only: tuple[str, ...] = (),
    seed: int = 0,
) -> None:
    """The share fooled within a third of the budget, and within all of it.

    The bounds are those of the network's own input. Behind the server they grow with the image,
    so that the same changes can reach the network.

    Args:
        scales: The sent image's side, as a multiple of the network's. The server's own is added.
        only: Some of linf, l2, patch, pixel and labels.
    """
    loaded = ea.load_model(model)
    own, _ = ea.load_images(images, loaded, first=first)
    side = own.shape[2]
    before_crop = int(side / CROP)

    def as_seen(sent: Tensor) -> Tensor:
        return center_crop(resized(sent, before_crop), [side, side])

    def served(batch: Tensor) -> Tensor:
        return network(as_seen(batch * 255))

    def methods(zoom: float) -> dict[str, tuple[ea.Method, str]]:
        return {
            "linf": (ea.Linf(linf), "scores"),
            "l2": (ea.L2(l2 * zoom), "scores"),
            "patch": (ea.Patch(round(patch * zoom)), "scores"),
            "pixel": (ea.Pixel(max(1, round(pixels * zoom**2))), "scores"),
            "labels": (ea.L2(2 * l2 * zoom), "label"),
        }

    sides = [*(round(scale * side) for scale in scales), before_crop]
    rows = {name: [name] for name in only or methods(1)}
    with open_session(loaded, None) as session:
        network = session.scores
        cases = [(lambda batch: network(batch), as_seen(own), 1.0)]
        cases += [(served, resized(own, sent), sent / before_crop) for sent in sides]
        for function, sent, zoom in cases:
            for name, row in rows.items():
                method, access = methods(zoom)[name]
                result = ea.attack(function, sent, "predicted", method, budget, seed, access=access)
                shares = result.success_within([budget // 3, budget])
                row.append(" / ".join(f"{100 * share:.0f}" for share in shares))
    print_table(["Search", "No resizing", *(f"Sent at {sent}" for sent in sides)], rows.values())


if __name__ == "__main__":
    run(main)
