"""The six promises, and the need for evidence, as tests of one method."""

import copy
import gc
import random
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import pytest
import torch
from deap.base import Toolbox
from PIL import Image
from torch import Tensor

from evo_attack.api.attacking import attack
from evo_attack.api.folders import load_result
from evo_attack.criteria import Criterion, Goal
from evo_attack.data.image_format import Shape
from evo_attack.errors import ModelError, Unsupported
from evo_attack.evolve.evaluator import REPEATS
from evo_attack.methods.base import Method
from evo_attack.models.loading import load_model
from evo_attack.results.attack import Detail, Result, Status
from evo_attack.testing.toys import Linear, convolutional, random_images, same_results


class _FirstOutputRises(Criterion):
    def margin(self, outputs: Tensor, goal: Goal) -> Tensor:
        return outputs[:, 0, 0] - goal.clean[:, 0, 0] - 0.25


def _received(run: Callable[..., Result], **options: Any) -> list[bytes]:
    """Every image that the run sends, which tells far more than the few that fool."""
    model, images = Linear(), list[Tensor]()
    model.register_forward_pre_hook(lambda _, x: images.extend((x[0] * 255).round().byte().cpu()))
    run(model, **options)
    return [image.numpy().tobytes() for image in images]


class MethodContract:
    """Subclass it in a test file, under a name that begins with Test, and set `method`.

    The method attacks a linear model of random 3x8x8 images. Give it a bound and steps with which
    it fools some of them within `budget`, and not all at once.

    Attributes:
        brief_budget: For the tests that need no success.
        options: More for `attack`, such as an `access`.
        targets: The values of `target` that the method takes.
        is_random: Whether another seed gives another result.
        is_guided: Whether the answers steer it, so that its failures can count as robust.
        stops_at_first_success: False for a method that runs to its own end.

    Example:
        >>> from evo_attack.testing import MethodContract
        >>> class TestNoise(MethodContract):
        ...     method = ea.Linf(9 / 255)
    """

    method: Method
    budget, brief_budget = 150, 12
    options: ClassVar[dict[str, Any]] = {}
    targets: tuple[Any, ...] = (None, "random", "all")
    is_random = is_guided = stops_at_first_success = True

    def is_within(self, originals: Tensor, changed: Tensor) -> Tensor:
        """(N,) bool. Override it with a check that does not rely on the threat's own."""
        return self.method.threat.distance(originals, changed) <= self.method.threat.bound

    def run(self, model: Any, images: Tensor, labels: Any = None, **options: Any) -> Result:
        if options.get("target") not in self.targets:
            options["target"] = None
        options = {"budget": self.budget} | self.options | options
        return attack(model, images, labels, self.method, **options)

    def run_briefly(self, model: Any, images: Tensor, **options: Any) -> Result:
        return self.run(model, images, budget=self.brief_budget, **options)

    def preparation(self) -> int:
        """The queries that the method spends on 24 images before any search."""
        return 0

    @pytest.mark.parametrize("target", [None, "all"])
    def test_successes_are_real(self, target: Any, tmp_path: Path) -> None:
        model, images = Linear(), random_images(24)
        result = self.run(model, images, target=target, out=tmp_path)
        originals = images.repeat_interleave(len(result) // 24, 0)
        success = result.success
        assert success.any()
        assert result.summary()["total_queries"] == model.received
        assert result.queries.max() <= self.budget
        assert result.adversarial.dtype == torch.uint8
        assert self.is_within(originals, result.adversarial).all()
        assert torch.equal(result.adversarial[~success], originals[~success])
        saved = [np.array(Image.open(path)) for path in sorted(tmp_path.glob("adversarial/*.png"))]
        reloaded = torch.from_numpy(np.stack(saved)).permute(0, 3, 1, 2)
        assert torch.equal(reloaded, result.adversarial[success])
        assert torch.equal(model.predict(result.adversarial), result.predicted)
        assert (result.predicted != result.labels)[success].all()
        if target is not None and target in self.targets:
            assert torch.equal(result.predicted[success], result.targets[success])
        confidence = model(result.adversarial / 255).softmax(1).amax(1)
        assert torch.allclose(result.confidence, confidence)
        loaded = load_result(tmp_path)
        assert same_results(loaded, result) and loaded.summary() == result.summary()

    @pytest.mark.parametrize(
        ("budget", "target"), [(1, "all"), (2, None), (3, "all"), (9, "all"), (37, None)]
    )
    def test_every_query_is_counted(self, budget: int, target: Any) -> None:
        model = Linear()
        result = self.run(model, random_images(), budget=budget, target=target)
        assert result.queries.sum() + sum(result.overhead.values()) == model.received
        assert result.queries.min() >= 1 and result.queries.max() <= budget
        assert result.overhead == {} or self.preparation()
        assert Status.ERROR not in result.status

    def test_every_fooled_image_stops_spending(self) -> None:
        """After the call that first fools it, the model gets an image once more, to confirm it."""
        if not self.stops_at_first_success or self.method.shrink:
            pytest.skip("it goes on after a success")
        model, images, calls = Linear(), random_images(24), list[Tensor]()
        model.register_forward_pre_hook(lambda _, x: calls.append((x[0].detach() * 255).round()))
        result = self.run(model, images, batch_size=2**14, device="cpu")
        judge, fooled, later = Linear(), torch.zeros(24, dtype=torch.bool), torch.zeros(24).long()
        for sent in calls:
            owners = torch.cdist(sent.flatten(1), images.flatten(1).float()).argmin(1)
            later.index_add_(0, owners, fooled[owners].long())
            wrong = judge.predict(sent) != result.labels[owners]
            fooled[owners[wrong & self.is_within(images[owners], sent.byte())]] = True
        assert fooled.any() and torch.equal(fooled, result.success)
        # A few more repeats show that the model's answers do not vary.
        checks = REPEATS if self.options.get("access") == "label" else 1
        assert later[fooled].min() >= 1 and later.sum() <= fooled.sum() + checks

    @pytest.mark.parametrize("most", [1, 5, 9, 30])
    def test_max_queries_caps_the_run_and_calls_nothing_robust(self, most: int) -> None:
        model, most = Linear(), most + self.preparation()
        result = self.run(model, random_images(24), max_queries=most, unit_size=10)
        assert result.queries.sum() + sum(result.overhead.values()) == model.received <= most
        assert result.status[-1] == Status.ERROR
        assert result.summary()["robust"] == result.status.count(Status.BUDGET_SPENT)
        assert "cut_off" in [note.code for note in result.notes]

    def test_rates_name_their_denominator(self) -> None:
        model, images = Linear(), random_images(24)
        labels = model.predict(images)
        labels[:4] = (labels[:4] + 1) % 4
        result = self.run(model, images, labels)
        summary, fooled = result.summary(), int(result.success.sum())
        assert result.status[:4] == [Status.ALREADY_WRONG] * 4
        assert result.queries[:4].tolist() == [1] * 4
        assert summary["clean_accuracy"] == 20 / 24
        assert summary["success_rate"] == fooled / 20
        held = 20 - fooled - result.detail.count(Detail.CLOSING_IN)
        assert summary["robust_accuracy"] == (held if self.is_guided else 0) / 24
        assert summary["robust"] + summary["inconclusive"] == 20 - fooled
        assert summary["budget"] == self.budget

    @pytest.mark.parametrize("cause", ["blind", "never begun", "noise"])
    def test_a_search_without_evidence_is_never_robust(self, cause: str) -> None:
        network, images = Linear(), random_images(4)
        lead = 50 * torch.eye(4)[0]
        models = {
            "blind": lambda x: lead + 0 * network(x),
            "never begun": network,
            "noise": lambda x: lead + 0 * network(x) + torch.randn(len(x), 4),
        }
        budget = 2 if cause == "never begun" else self.budget
        result = self.run(models[cause], images, budget=budget, device="cpu")
        # Zero gradients are an error of their own.
        is_error = cause != "never begun" and self.method.needs_gradients
        assert result.status == [Status.ERROR if is_error else Status.INCONCLUSIVE] * 4
        assert result.summary()["robust"] == 0 and all(result.detail)

    def test_nothing_changes_outside_a_mask(self) -> None:
        model, images = Linear(), random_images(48)
        mask = torch.ones(48, 8, 8, dtype=torch.bool)
        mask[::2, :2], mask[1::2, :, 6:] = False, False
        result = self.run(model, images, mask=mask)
        assert result.success.any() and Status.ERROR not in result.status
        assert not ((result.adversarial != images).any(1) & ~mask).any()
        assert torch.equal(model.predict(result.adversarial) != result.labels, result.success)

    def test_another_criterion_on_outputs_of_any_shape(self) -> None:
        network, images = Linear(), random_images(12)
        try:
            result = self.run(
                lambda x: network(x).view(-1, 2, 2), images, criterion=_FirstOutputRises()
            )
        except Unsupported as reason:
            pytest.skip(str(reason))
        assert result.queries.sum() + sum(result.overhead.values()) == network.received
        rise = network.cpu()(result.adversarial / 255)[:, 0] - network(images / 255)[:, 0]
        assert result.success.any() and torch.equal(rise > 0.25, result.success)

    def test_an_interrupted_run_goes_on_to_the_same_result(self, tmp_path: Path) -> None:
        reference, model, images = Linear(), Linear(), random_images(12)
        run = partial(self.run, images=images, budget=2 * self.brief_budget, unit_size=8)
        unbroken = run(reference)

        def interrupt(*_: Any) -> None:
            if model.received > 0.6 * reference.received:
                raise KeyboardInterrupt

        with model.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            run(model, out=tmp_path)
        resumed = run(model, out=tmp_path)
        assert same_results(resumed, unbroken)
        assert resumed.queries.sum() + sum(resumed.overhead.values()) == model.received

    @pytest.mark.parametrize("fails", [False, True])
    def test_the_users_things_come_back_untouched(self, fails: bool) -> None:
        model: Any = convolutional().train()
        images, calls = random_images() / 255, list[Tensor]()
        model[3].eval()
        model[5].weight.grad = torch.ones_like(model[5].weight)
        model[0].bias.requires_grad_(False)

        def meddle(*_: Any) -> None:
            calls.append(random.random() + np.random.rand() + torch.rand(()))
            if fails and len(calls) > 2:
                raise RuntimeError("broken")

        def generators() -> tuple[Any, ...]:
            numpy_state = cast(tuple, np.random.get_state())[1]
            return random.getstate(), numpy_state.tolist(), torch.get_rng_state().tolist()

        model.register_forward_pre_hook(meddle)
        weights, given, states = copy.deepcopy(model.state_dict()), images.clone(), generators()
        storage = [(weight.data_ptr(), weight.stride()) for weight in model.parameters()]
        with pytest.raises(ModelError, match="broken") if fails else nullcontext():
            self.run_briefly(model, images)
        assert all(torch.equal(value, weights[key]) for key, value in model.state_dict().items())
        assert storage == [(weight.data_ptr(), weight.stride()) for weight in model.parameters()]
        assert [layer.training for layer in model] == [True, True, True, False, True, True]
        assert [weight.requires_grad for weight in model[0].parameters()] == [True, False]
        assert model[0].weight.grad is None and (model[5].weight.grad == 1).all()
        assert torch.equal(images, given) and generators() == states

    def test_a_seed_fixes_the_result_whatever_the_batch_size(self) -> None:
        images = random_images(12)
        model, first = Linear(), self.run(Linear(), images, seed=3)
        assert same_results(first, self.run(model, images, seed=3, batch_size=7))
        assert max(model.calls) <= 7
        run = partial(self.run_briefly, images=images[:4], seed=3, unit_size=2, target="random")
        assert _received(run) == _received(run, batch_size=1)
        if self.is_random:
            assert _received(run, target=None) != _received(run, target=None, seed=4)
        else:
            assert same_results(first, self.run(Linear(), images, seed=4))

    def test_a_unit_does_not_depend_on_the_others(self) -> None:
        if self.preparation():
            pytest.skip("its units share what it prepared")
        images = random_images(10)
        changed = torch.cat([random_images(5, seed=1), images[5:]])
        first, second = (
            _received(self.run_briefly, images=batch, unit_size=5) for batch in (images, changed)
        )
        opening = images[5].numpy().tobytes()
        assert first[first.index(opening) :] == second[second.index(opening) :]

    def test_preprocessing_belongs_to_the_model(self) -> None:
        network, images = Linear(), random_images(12)
        model = load_model(lambda x: network(x / 4 + 0.5), mean=0.5, std=0.25, shape=(3, 8, 8))
        normalised, plain = (self.run_briefly(own, images) for own in (model, Linear()))
        assert torch.equal(normalised.clean_confidence, plain.clean_confidence)
        assert torch.equal(normalised.success, plain.success)

    @pytest.mark.parametrize(("shape", "classes"), [((1, 6, 9), 2), ((3, 7, 5), 3)])
    def test_grey_and_oblong_images_and_few_classes(self, shape: Shape, classes: int) -> None:
        model, images = Linear(shape, classes), random_images(48, shape)
        result = self.run(model, images)
        assert result.success.any()
        assert torch.equal(model.predict(result.adversarial) != result.labels, result.success)

    @pytest.mark.parametrize("mask", [None, (0, 1, 7, 8)])
    def test_every_tensor_is_made_on_the_runs_device(self, mask: Any) -> None:
        run = partial(self.run, Linear(), random_images(), target="random", device="cpu", mask=mask)
        run = partial(run, budget=self.brief_budget) if mask else run
        expected = run()
        # A tensor made without a device lands on `meta`, as it would on the CPU in a GPU run.
        with torch.device("meta"):
            assert same_results(run(), expected)

    @pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    def test_on_a_gpu(self) -> None:
        model, images = Linear(), random_images(24)
        result = self.run(model, images)
        assert result.settings["device"].startswith("cuda") and not model.weight.is_cuda
        assert result.success.any()
        assert result.queries.sum() + sum(result.overhead.values()) == model.received
        assert torch.equal(model.predict(result.adversarial) != result.labels, result.success)
        assert same_results(result, self.run(model, images, batch_size=7))

    def test_a_finished_unit_frees_its_search_without_the_garbage_collector(self) -> None:
        made: list[Any] = []

        def watch(toolbox: Toolbox) -> None:
            search = toolbox.update.func.__self__
            made.extend(map(weakref.ref, (toolbox, search, search.evaluator)))

        gc.disable()
        try:
            self.run_briefly(Linear(), random_images(4), unit_size=2, customise=watch)
            assert len(made) == 6 and not any(reference() for reference in made)
        finally:
            gc.enable()
