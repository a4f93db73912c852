"""Every built-in method under the contract, each with a check of its bound that is not its own."""

import torch

import evo_attack as ea
from evo_attack.methods import METHODS
from evo_attack.testing.contract import MethodContract
from evo_attack.testing.toys import SHAPE, Linear, random_images


def pixels(most):
    return lambda change: change.any(1).sum((1, 2)) <= most


def levels(most):
    return lambda change: change.abs().amax((1, 2, 3)) <= most


def length(most):
    return lambda change: (change / 255).flatten(1).norm(dim=1) <= most


def two_by_two(change):
    places = [image.any(0).nonzero() for image in change]
    return torch.tensor([not len(p) or (p.amax(0) - p.amin(0)).max() < 2 for p in places])


def contract(method, fits, **differences):
    def is_within(self, originals, changed):
        return fits(changed.int() - originals.int())

    guided = getattr(method, "search", None) != "random"
    known = {
        "budget": 150 if method.needs_gradients else 60,
        "method": method,
        "is_within": is_within,
        "is_guided": guided,
    }
    return type("Contract", (MethodContract,), known | differences)


BY_LABELS = {"options": {"access": "label"}}
TestOnePixel = contract(ea.Pixel(1), pixels(1))
TestFewPixels = contract(ea.Pixel(3), pixels(3))
TestPixelDe = contract(ea.Pixel(2, "de", 12), pixels(2))
TestPixelRandom = contract(ea.Pixel(3, "random"), pixels(3))
TestPixelShrink = contract(ea.Pixel(4, shrink=True), pixels(4))
TestLinf = contract(ea.Linf(9 / 255), levels(9))
TestLinfRandom = contract(ea.Linf(9 / 255, "random"), levels(9))
TestLinfLabels = contract(ea.Linf(9 / 255), levels(9), budget=100, **BY_LABELS)
TestLinfShrink = contract(ea.Linf(9 / 255, shrink=True), levels(9))
TestL2Labels = contract(ea.L2(0.6), length(0.6), budget=100, **BY_LABELS)
TestL2ShrinkLabels = contract(ea.L2(0.6, shrink=True), length(0.6), budget=100, **BY_LABELS)
TestPixelLabels = contract(ea.Pixel(3), pixels(3), **BY_LABELS)
TestPatchLabels = contract(ea.Patch(2), two_by_two, **BY_LABELS)
TestPatchShrink = contract(ea.Patch(2, shrink=True), two_by_two)
TestL2 = contract(ea.L2(0.6), length(0.6))
TestL2Cma = contract(ea.L2(0.6, "cma"), length(0.6))
TestL2Random = contract(ea.L2(0.6, "random"), length(0.6))
TestL2Shrink = contract(ea.L2(0.6, shrink=True), length(0.6))
TestPatch = contract(ea.Patch(2), two_by_two)
TestPatchRandom = contract(ea.Patch(2, "random"), two_by_two)
# It has other weights, so that the blind moves get turns too.
SURROGATE = {"surrogate": ea.load_model(Linear(seed=1), shape=SHAPE), "surrogate_passes": 1}
WITH_SURROGATE = {"options": SURROGATE}
BY_LABELS_WITH_SURROGATE = {"options": SURROGATE | {"access": "label"}}
TestLinfSurrogate = contract(ea.Linf(9 / 255), levels(9), **WITH_SURROGATE)
TestL2LabelsSurrogate = contract(ea.L2(0.6), length(0.6), **BY_LABELS_WITH_SURROGATE)
TestPixelSurrogate = contract(ea.Pixel(3), pixels(3), **WITH_SURROGATE)
TestPatchSurrogate = contract(ea.Patch(2), two_by_two, **WITH_SURROGATE)
TestFgsm = contract(ea.FGSM(6 / 255), levels(6), is_random=False)
TestPgd = contract(ea.PGD(6 / 255, 8, 2), levels(6))
TestApgd = contract(ea.APGD(6 / 255), levels(6))
TestApgdL2 = contract(ea.APGD(0.5, "l2"), length(0.5))
TestApgdShrink = contract(ea.APGD(6 / 255, shrink=True), levels(6))
TestApgdL2Shrink = contract(ea.APGD(0.5, "l2", shrink=True), length(0.5))
TestSparsePgdShrink = contract(ea.SparsePGD(4, shrink=True), pixels(4), is_random=False)
TestSparsePgd = contract(ea.SparsePGD(2), pixels(2))
TestLbfgs = contract(ea.LBFGS(0.5), length(0.5), is_random=False, stops_at_first_success=False)


class TestUniversalPatch(contract(ea.UniversalPatch(0.2, 12), pixels(12))):
    stops_at_first_success = False  # it has one try

    def run(self, model, images, labels=None, **options):
        """It takes one target for all, and every second image is for training."""
        images = images.repeat_interleave(2, 0)
        labels = None if labels is None else labels.repeat_interleave(2)
        if isinstance(options.get("mask"), torch.Tensor):
            options["mask"] = options["mask"].repeat_interleave(2, 0)
        options["target"] = 1 if options.get("target") else None
        return ea.attack(model, images, labels, self.method, **{"budget": self.budget} | options)

    def preparation(self):
        return sum(self.run(Linear(), random_images(24)).overhead.values())


def test_every_method_is_under_contract():
    suites = [suite for name, suite in globals().items() if name.startswith("Test")]
    assert {type(suite.method) for suite in suites} >= set(METHODS)
