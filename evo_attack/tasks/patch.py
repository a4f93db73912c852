"""A universal patch's run: trained on half of the images, and judged on the other half."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from evo_attack.criteria import Goal
from evo_attack.data.classes import NONE, require_known
from evo_attack.data.source import ImageSource, Subset
from evo_attack.data.targets import Targets
from evo_attack.errors import InputError, QueriesExhausted
from evo_attack.evolve.attack_evaluator import goals_for
from evo_attack.evolve.search import Search
from evo_attack.executors.jobs import Executor, InProcess
from evo_attack.executors.progress import Progress
from evo_attack.methods.with_gradients import UniversalPatch
from evo_attack.oracle.counting import UNLIMITED, Oracle
from evo_attack.oracle.statistics import QueryStats
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results.attack import Rows, TrainedPatch
from evo_attack.storage.checkpoints import Checkpoint
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.journal import recorder_for
from evo_attack.tasks.attack import AttackRun
from evo_attack.whitebox.universal_patch import pasted_at, train_patch

MOST_TRAINING_IMAGES = 2048
MOST_CURVE_IMAGES = 128
CURVE_AREAS = (0.1, 0.2, 0.35, 0.5, 0.75, 1.5)
"""As multiples of the method's area, whose own point is the run's result."""


class PatchRun(AttackRun):
    method: UniversalPatch
    raisable = ()  # more images would train another patch

    def choose_images(self, folder: RunFolder | None) -> None:
        """Every second one. The others are for training."""
        everything, target = self.source, self.targets.describe()
        if len(everything) < 2:
            raise InputError(
                "A universal patch needs two images or more: it is judged on unseen ones."
            )
        if not isinstance(target, int | None):
            raise InputError("A universal patch has one target class for all images, or none.")
        self.source = Subset(everything, range(1, len(everything), 2))
        self.targets = Targets.given(target, self.source, self.model.classes)
        self._seen_masks = None if self.masks is None else self.masks[::2]
        self.masks = None if self.masks is None else self.masks[1::2]
        self._seen, self._target = Subset(everything, range(0, len(everything), 2)), target

    def prepare(self, executor: Executor, folder: RunFolder | None) -> Callable[..., Search]:
        if not isinstance(executor, InProcess):
            raise InputError(
                "A universal patch is trained in one process: leave out workers and scheduler."
            )
        checkpoint = Checkpoint(folder, "patch")
        state, values = checkpoint.load() or ({}, {"tally": {}})
        if "curve" not in values:
            if folder and self.store.units:
                raise folder.lost_checkpoint()
            most = self.settings.max_queries
            oracle = Oracle(
                executor.session,
                self.source.shape,
                self.engine,
                max_queries=most and most - self.sent,
                recorder=recorder_for(folder, "patch", answers=False),
                earlier=QueryStats(**values["tally"]),
                reads_classes=self.criterion.reads_classes,
            )
            try:
                state, curve, steep = self._train(oracle, state, checkpoint)
            except QueriesExhausted:
                raise InputError(
                    f"max_queries ran out after {oracle.sent:,} queries, before the patch was "
                    "trained and measured. Allow more, or fewer steps."
                ) from None
            values = {"tally": asdict(oracle.stats()), "curve": curve, "steep": steep}
            checkpoint.save(state, values)
        patch = state["patch"].to(executor.device)
        self.store.stats = QueryStats(**values["tally"]).then(self.store.stats)
        self._image, self._other_areas = _with_transparency(patch), values["curve"]
        return partial(self.method.make_search, patch=patch, steep=values.get("steep", True))

    def trained_patch(self, rows: Rows) -> TrainedPatch:
        points = {area: (fooled, attacked) for area, fooled, attacked in self._other_areas}
        points[round(self.method.area, 6)] = int(rows.success.sum()), int(rows.attacked.sum())
        curve = [(area, *counts) for area, counts in sorted(points.items()) if counts[1]]
        return TrainedPatch(self._image, curve)

    def _train(
        self, oracle: Oracle, state: dict[str, Tensor], checkpoint: Checkpoint
    ) -> tuple[dict[str, Tensor], list[tuple[float, int, int]], bool]:
        def on_step(step: int) -> None:
            oracle.write_off("training the patch")
            if checkpoint.due:
                checkpoint.save(state, {"tally": asdict(oracle.stats())})
            if self.progress:
                self.progress(Progress((step + 1) / self.method.steps, "training the patch"))

        method = self.method
        seed = derived_seed(self.settings.seed, 0, 3)
        generator = torch.Generator(oracle.device).manual_seed(seed)
        oracle.open(1, UNLIMITED)
        with private_global_generators(seed):
            images, masks, goal, _ = self._with_goals(
                oracle, self._seen, self._seen_masks, MOST_TRAINING_IMAGES
            )
            patch = train_patch(
                method.area,
                method.steps,
                method.images_per_step,
                oracle,
                images,
                masks,
                goal,
                generator,
                state,
                on_step,
            )
            oracle.write_off("training the patch")
            curve = self._curve(oracle, patch, generator)
            oracle.write_off("trying other areas")
        return {"patch": patch}, curve, bool(state["exp_avg_sq"].any())

    def _curve(
        self, oracle: Oracle, patch: Tensor, generator: torch.Generator
    ) -> list[tuple[float, int, int]]:
        images, masks, goal, attackable = self._with_goals(
            oracle, self.source, self.masks, MOST_CURVE_IMAGES
        )
        masks = None if masks is None else masks[attackable]
        images, goal = images[attackable], goal[attackable]
        curve = []
        for area in (self.method.area * multiple for multiple in CURVE_AREAS if len(images)):
            patched = pasted_at(area, patch, images, generator, masks)
            answers = oracle.ask(patched)
            fooled = answers.valid & (goal.margin(answers.scores) > 0)
            curve.append((round(area, 6), int(fooled.sum()), len(images)))
        return curve

    def _with_goals(
        self, oracle: Oracle, source: ImageSource, masks: Tensor | None, most: int
    ) -> tuple[Tensor, Tensor | None, Goal, Tensor]:
        """A sample on the device, its masks and goals, and where there is anything to attack."""
        chosen, device = source.sample(most), oracle.device
        images, labels = source.take(chosen)
        clean = oracle.ask(images := images.to(device))
        labels = clean.predicted if labels is None else labels.to(device)
        targets = torch.full_like(labels, NONE if self._target is None else self._target)
        if oracle.reads_classes:
            require_known(labels.maximum(targets), oracle.classes, "The labels or the target")
        index = torch.tensor([source.places[place] for place in chosen], device=device)
        goal = goals_for(oracle, self.criterion, clean, labels, targets=targets, index=index)
        attackable = goal.is_right(clean) & ((targets != labels) | (targets == NONE))
        return images, None if masks is None else masks[chosen].to(device), goal, attackable


def _with_transparency(patch: Tensor) -> Tensor:
    side = patch.shape[1]
    steps = (2 * torch.arange(side, device=patch.device) + 1) / side - 1
    disc = (steps[:, None] ** 2 + steps**2 <= 1).float()
    return (torch.cat([patch, disc[None]]) * 255).round().to(torch.uint8).cpu()
