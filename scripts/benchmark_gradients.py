"""The white-box methods beside torchattacks, and beside one SciPy run per image.

python scripts/benchmark_gradients.py linf MODEL IMAGES --eps 2/255
python scripts/benchmark_gradients.py lbfgs MODEL IMAGES --first 200
"""

import torch
from benchmarking import Plain, now, print_table
from cyclopts import App
from gradient_peers import scipy_alone
from torch import Tensor

import evo_attack as ea

app = App(help=__doc__)


def correct_images(model: ea.Model, images: str, first: int | None) -> tuple[Tensor, Tensor, int]:
    pixels, labels = ea.load_images(images, model, first=first)
    clean = ea.attack(model, pixels, labels, budget=1)
    return pixels[clean.correct], clean.labels[clean.correct], len(pixels)


@app.command
def linf(
    model: str, images: str, /, *, eps: str = "8/255", first: int | None = None, pgd: bool = True
) -> None:
    """FGSM and PGD-40. Needs: pip install --no-deps torchattacks"""
    import torchattacks

    loaded = ea.load_model(model)
    plain, rows = Plain(loaded), []
    pixels, labels, total = correct_images(loaded, images, first)
    bound = ea.FGSM(eps).bound / 255
    pairs = [(ea.FGSM(eps), torchattacks.FGSM(plain, bound))]
    pairs += [(ea.PGD(eps, 40), torchattacks.PGD(plain, bound, bound / 8, 40))] * pgd
    for method, peer in pairs:
        ours = ea.attack(loaded, pixels, labels, method)
        size = ours.settings["batch_size"]
        began = now()
        batches = zip((pixels / 255).split(size), labels.split(size), strict=True)
        theirs = torch.cat([peer(*batch) for batch in batches])
        seconds = now() - began
        with torch.no_grad():
            fooled = torch.cat([plain(x).argmax(1) for x in theirs.split(size)]).cpu() != labels
        for name, success, time in (
            ("ours", ours.success, ours.seconds),
            ("torchattacks", fooled, seconds),
        ):
            error = 1 - (~success).sum() / total
            rows.append(
                [method.name, name, f"{success.float().mean():.1%}", f"{error:.1%}", f"{time:.2f}"]
            )
        if isinstance(method, ea.FGSM):
            differs = ((theirs.cpu() * 255).round() != ours.adversarial)[ours.success].flatten(1)
            print(
                f"FGSM differs in {differs.sum()} of {differs.numel():,} values, "
                f"in {differs.any(1).sum()} of {len(differs)} fooled images"
            )
    print_table(["Method", "By", f"Success of {len(labels)}", f"Error of {total}", "Seconds"], rows)


@app.command
def lbfgs(model: str, images: str, /, *, first: int | None = None) -> None:
    """L-BFGS towards a random target: all images at once, and then one at a time."""
    loaded = ea.load_model(model)
    pixels, labels, _ = correct_images(loaded, images, first)
    batched = ea.attack(loaded, pixels, labels, ea.LBFGS(), target="random")
    plain = Plain(loaded)
    began = now()
    alone = [
        scipy_alone(plain, *case) for case in zip(pixels, batched.targets.tolist(), strict=True)
    ]
    seconds = now() - began
    reached = [distortion for distortion in alone if distortion is not None]
    rows = [
        ["ours", int(batched.success.sum()), batched.summary()["mean_distortion"], batched.seconds],
        ["one SciPy run per image and c", len(reached), sum(reached) / len(reached), seconds],
    ]
    print_table(
        ["L-BFGS", f"Reached, of {len(labels)}", "Mean RMS distortion", "Seconds"],
        [
            [name, count, f"{distortion:.4f}", f"{time:.1f}"]
            for name, count, distortion, time in rows
        ],
    )
    one_by_one = ea.attack(loaded, pixels, labels, ea.LBFGS(), target=batched.targets, unit_size=1)
    print(f"Our own search, one image at a time: {one_by_one.seconds:.1f} s")


if __name__ == "__main__":
    app()
