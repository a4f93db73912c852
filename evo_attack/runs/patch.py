"""A universal patch's run: trained on half of the images, and judged on the other half."""

from dataclasses import asdict
from functools import partial

import torch
from torch import Tensor

from evo_attack.classes import require_known
from evo_attack.data.source import ImageSource, Subset
from evo_attack.errors import InputError, QueriesExhausted
from evo_attack.goals import Goal
from evo_attack.methods import UniversalPatch
from evo_attack.oracle import UNLIMITED, Oracle
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results import TrainedPatch
from evo_attack.runs.attack import AttackRun
from evo_attack.runs.checkpoints import Checkpoint
from evo_attack.runs.executors import Executor, InProcess, recorder_for
from evo_attack.runs.folder import RunFolder
from evo_attack.runs.progress import Progress
from evo_attack.runs.searches import StartSearch
from evo_attack.runs.targets import Targets
from evo_attack.tally import Tally
from evo_attack.whitebox.universal_patch import PatchTrial, pasted_at, train_patch

MOST_TRAINING_IMAGES = 2048
MOST_CURVE_IMAGES = 128
CURVE_AREAS = (0.1, 0.2, 0.35, 0.5, 0.75, 1.0, 1.5)
"""As multiples of the method's area."""


class PatchRun(AttackRun):
    method: UniversalPatch

    def prepare(self, executor: Executor, folder: RunFolder | None) -> StartSearch:
        if not isinstance(executor, InProcess):
            raise InputError(
                "A universal patch is trained in one process: leave out workers and scheduler."
            )
        everything, target = self.source, self.targets.describe()
        if len(everything) < 2:
            raise InputError(
                "A universal patch needs two images or more: it is judged on unseen ones."
            )
        if not isinstance(target, int | None):
            raise InputError("A universal patch has one target class for all images, or none.")
        self.source = Subset(everything, range(1, len(everything), 2))
        self.targets = Targets.given(target, len(self.source), self.model.classes)
        seen = Subset(everything, range(0, len(everything), 2)[:MOST_TRAINING_IMAGES])
        super().prepare(executor, folder)
        checkpoint = Checkpoint(folder, "patch")
        state, values = checkpoint.load() or ({}, {"tally": {}})
        if "curve" not in values:
            oracle = Oracle(
                executor.session,
                self.source.shape,
                self.engine,
                max_queries=self.settings.max_queries,
                recorder=recorder_for(folder, "patch", answers=False),
                earlier=Tally(**values["tally"]),
            )
            try:
                state, curve = self._train(oracle, seen, target, state, checkpoint)
            except QueriesExhausted:
                raise InputError(
                    f"max_queries ran out after {oracle.sent:,} queries, before the patch was "
                    "trained and measured. Allow more, or fewer steps."
                ) from None
            values = {"tally": asdict(oracle.tally()), "curve": curve}
            checkpoint.save(state, values)
        patch, self.store.tally = state["patch"].to(executor.device), Tally(**values["tally"])
        self.patch = TrainedPatch(
            _with_transparency(patch), [tuple(point) for point in values["curve"]]
        )
        return partial(PatchTrial, patch)

    def _train(
        self,
        oracle: Oracle,
        seen: ImageSource,
        target: int | None,
        state: dict[str, Tensor],
        checkpoint: Checkpoint,
    ) -> tuple[dict[str, Tensor], list[tuple[float, int, int]]]:
        def on_step(step: int) -> None:
            oracle.write_off("training the patch")
            if checkpoint.due:
                checkpoint.save(state, {"tally": asdict(oracle.tally())})
            if self.progress:
                self.progress(Progress((step + 1) / self.method.steps, "training the patch"))

        seed = derived_seed(self.settings.seed, 0, 3)
        generator = torch.Generator(oracle.device).manual_seed(seed)
        oracle.open(1, UNLIMITED)
        with private_global_generators(seed):
            images, goal, _ = _with_goals(oracle, seen, len(seen), target)
            patch = train_patch(self.method, oracle, images, goal, generator, state, on_step)
            oracle.write_off("training the patch")
            curve = self._curve(oracle, patch, target, generator)
            oracle.write_off("trying other areas")
        return {"patch": patch}, curve

    def _curve(
        self, oracle: Oracle, patch: Tensor, target: int | None, generator: torch.Generator
    ) -> list[tuple[float, int, int]]:
        images, goal, attackable = _with_goals(oracle, self.source, MOST_CURVE_IMAGES, target)
        images, goal = images[attackable], goal[attackable]
        curve = []
        for area in (self.method.area * multiple for multiple in CURVE_AREAS if len(images)):
            patched = pasted_at(area, patch, images, generator)
            answers = oracle.ask(patched)
            fooled = answers.valid & (goal.margin(answers.scores) > 0)
            curve.append((round(area, 6), int(fooled.sum()), len(images)))
        return curve


def _with_goals(
    oracle: Oracle, source: ImageSource, most: int, target: int | None
) -> tuple[Tensor, Goal, Tensor]:
    """Images on the device, their goals, and which of them there is anything to attack in."""
    images, labels = source.read(0, min(most, len(source)))
    images = images.to(oracle.device)
    predicted = oracle.ask(images).predicted
    labels = predicted.clamp(min=0) if labels is None else labels.to(oracle.device)
    goal = Goal(labels if target is None else torch.full_like(labels, target), target is not None)
    require_known(labels.maximum(goal.classes), oracle.classes, "The labels or the target")
    return images, goal, (predicted == labels) & ((goal.classes != labels) | (target is None))


def _with_transparency(patch: Tensor) -> Tensor:
    side = patch.shape[1]
    steps = (2 * torch.arange(side, device=patch.device) + 1) / side - 1
    disc = (steps[:, None] ** 2 + steps**2 <= 1).float()
    return (torch.cat([patch, disc[None]]) * 255).round().to(torch.uint8).cpu()
