"""Other libraries' attacks with gradients, at the settings of ours.

pip install adversarial-robustness-toolbox foolbox && pip install --no-deps torchattacks
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from benchmarking import Plain, art_classifier, now
from scipy.optimize import Bounds, minimize
from torch import Tensor

import evo_attack as ea

Attack = Callable[[Tensor, Tensor], Tensor]
"""Maps a batch of [0, 1] images and their labels to changed images."""


def linf_peers(model: Plain, method: ea.FGSM | ea.PGD, example: Tensor) -> dict[str, Attack]:
    import foolbox
    import torchattacks
    from art.attacks import evasion

    eps, classifier = method.threat.bound / 255, art_classifier(model, example)
    if isinstance(method, ea.FGSM):
        first, second = torchattacks.FGSM(model, eps), foolbox.attacks.FGSM()
        third = evasion.FastGradientMethod(classifier, eps=eps, batch_size=2**14)
    else:
        steps, size = method.steps, 5 * eps / method.steps
        first = torchattacks.PGD(model, eps, size, steps)
        second = foolbox.attacks.LinfPGD(abs_stepsize=size, steps=steps)
        third = evasion.ProjectedGradientDescent(
            classifier, "inf", eps, size, None, steps, False, 1, 2**14, verbose=False
        )
    wrapped = foolbox.PyTorchModel(model, (0, 1), model.device)
    return {
        "torchattacks": first,
        "Foolbox": lambda images, labels: second.run(wrapped, images, labels, epsilon=eps),
        "ART": lambda images, labels: torch.from_numpy(
            third.generate(images.cpu().numpy(), labels.cpu().numpy())
        ).to(model.device),
    }


def torchattacks_apgd(model: Plain, method: ea.APGD, steps: int) -> Attack:
    import torchattacks

    return torchattacks.APGD(model, eps=method.threat.bound / 255, steps=steps)


def art_patch(model: Plain, method: ea.UniversalPatch, images: Tensor, labels: Tensor) -> Tensor:
    """Trains on every other image for as many steps as ours, and patches the rest."""
    from art.attacks.evasion import AdversarialPatchPyTorch

    seen, size = torch.arange(0, len(images), 2), method.images_per_step
    seen = seen[torch.randint(len(seen), (method.steps * size,))]
    scale = 2 * (method.area / np.pi) ** 0.5
    attack = AdversarialPatchPyTorch(
        art_classifier(model, images), scale_min=scale, scale_max=scale, learning_rate=0.15,
        max_iter=1, batch_size=size, patch_shape=images.shape[1:], targeted=False, verbose=False,
    )  # fmt: skip
    attack.generate(images[seen].cpu().numpy(), labels[seen].cpu().numpy())
    return torch.from_numpy(attack.apply_patch(images[1::2].cpu().numpy(), scale)).to(model.device)


def torchattacks_training(
    model: Plain, method: ea.Training, images: Tensor, labels: Tensor
) -> None:
    """The usual loop, with the same inner attack and the same judging of a tenth."""
    import torchattacks

    eps, held_out = float(method.eps), len(images) // 10
    inner, judge = (
        torchattacks.PGD(model, eps, 2.5 * eps / steps, steps)
        for steps in (method.steps, method.judging_steps)
    )
    optimiser = torch.optim.AdamW(model.network.parameters(), method.learning_rate)
    for _ in range(method.epochs):
        for batch in torch.arange(held_out, len(images)).split(method.batch_size):
            loss = F.cross_entropy(
                model.train()(inner(images[batch], labels[batch])), labels[batch]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        with torch.no_grad():
            model.eval()(images[:held_out])
        model(judge(images[:held_out], labels[:held_out]))


def scipy_alone(
    model: Plain, image: Tensor, target: int, deadline: float = math.inf
) -> float | None:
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
        if now() > deadline:
            return None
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
