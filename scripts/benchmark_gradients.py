"""The white-box methods beside torchattacks, and beside one SciPy run per image.

python scripts/benchmark_gradients.py linf MODEL IMAGES --eps 2/255
python scripts/benchmark_gradients.py lbfgs MODEL IMAGES --limit 200
"""

import numpy as np
import torch
import torch.nn.functional as F
from benchmarking import Plain, now, print_table
from cyclopts import App
from scipy.optimize import Bounds, minimize
from torch import Tensor

import evo_attack as ea

app = App(help=__doc__)


def correct_images(model: ea.Model, images: str, limit: int | None) -> tuple[Tensor, Tensor, int]:
    pixels, labels = ea.load_images(images, model, limit=limit)
    clean = ea.attack(model, pixels, labels, budget=1)
    return pixels[clean.correct], clean.labels[clean.correct], len(pixels)


@app.command
def linf(
    model: str, images: str, /, *, eps: str = "8/255", limit: int | None = None, pgd: bool = True
) -> None:
    """FGSM and PGD-40. Needs: pip install --no-deps torchattacks"""
    import torchattacks

    loaded = ea.load_model(model)
    plain, rows = Plain(loaded), []
    pixels, labels, total = correct_images(loaded, images, limit)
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
def lbfgs(model: str, images: str, /, *, limit: int | None = None) -> None:
    """L-BFGS towards a random target: all images at once, and then one at a time."""
    loaded = ea.load_model(model)
    pixels, labels, _ = correct_images(loaded, images, limit)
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


def scipy_alone(model: Plain, image: Tensor, target: int) -> float | None:
    """The textbook attack: cross-entropy, ten bisections of log c, and no rounding to 8 bits."""
    original = (image / 255).double().flatten().numpy()
    wanted = torch.tensor([target], device=model.device)

    def scores(values: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs = torch.tensor(values, dtype=torch.float32, device=model.device, requires_grad=True)
        return inputs, model(inputs.view(1, *image.shape))

    def objective(values: np.ndarray, c: float) -> tuple[float, np.ndarray]:
        inputs, outputs = scores(values)
        loss, change = F.cross_entropy(outputs, wanted), values - original
        gradient = torch.autograd.grad(loss, inputs)[0].cpu().numpy()
        return c * change @ change + loss.item(), 2 * c * change + gradient

    low, high, best = -3.0, 3.0, None
    for _ in range(10):
        middle = (low + high) / 2
        found = minimize(
            objective,
            original,
            (10**middle,),
            "L-BFGS-B",
            jac=True,
            bounds=Bounds(0, 1),
            options={"maxiter": 30},
        ).x
        if scores(found)[1].argmax() == target:
            low, best = middle, min(best or 1, float(np.sqrt(np.mean((found - original) ** 2))))
        else:
            high = middle
    return best


if __name__ == "__main__":
    app()
