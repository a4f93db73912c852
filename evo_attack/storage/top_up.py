"""An attack whose limits have been raised. It becomes an unfinished run that has its answers.

Each unit's rows are set aside first, so that no success is lost if a search takes another path.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from deap.tools import Logbook
from torch import Tensor

from evo_attack.data.classes import NONE, Classes
from evo_attack.data.jpeg import decoded
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.evolve.evaluator import REPEATS
from evo_attack.methods.base import Method
from evo_attack.methods.with_gradients import FGSM, LBFGS, PGD
from evo_attack.oracle.counting import UNLIMITED
from evo_attack.oracle.statistics import LOST, UNUSED, QueryStats
from evo_attack.randomness import private_global_generators
from evo_attack.results import verdicts
from evo_attack.results.attack import Detail, Rows, Status
from evo_attack.settings import AttackSettings
from evo_attack.storage.attack_store import (
    Accuracy,
    AttackStore,
    FinishedUnit,
    restored_rows,
    saved_rows,
    saved_units,
    sent_so_far,
)
from evo_attack.storage.checkpoints import Checkpoint
from evo_attack.storage.folder import CHECKPOINTS, RunFolder
from evo_attack.storage.journal import counter_of, write_count


def can_gain(rows: Rows, method: Method, settings: AttackSettings) -> Tensor:
    """Per row, whether more queries could change its outcome."""
    over = rows.has_status(Status.ALREADY_WRONG) | rows.has_detail(Detail.EXHAUSTED)
    if type(method) in (FGSM, PGD, LBFGS):  # any other's steps may follow from the budget
        over |= rows.has_detail(Detail.FINISHED)
    if method.shrink:
        return ~over & ~(rows.success & (rows.distance <= 1) & method.threat.whole)
    return ~over if settings.confidence is not None else ~over & ~rows.success


def sample_of(source: ImageSource) -> list[int]:
    return list(source.places) if source.selection.samples(source.total) else []


def selection_in(folder: RunFolder | None, limit: Any, first: Any, seed: Any) -> Selection:
    """A sample that holds the one which the folder's run took, if it is to be larger."""
    selection, record = Selection(limit, first, seed), folder.record() if folder else {}
    sample = record.get("sample", ())
    if limit and (limit > len(sample) or (limit == len(sample) and record.get("top_ups"))):
        return replace(selection, including=sample)
    return selection


def earlier_selection(record: dict[str, Any], source: ImageSource) -> ImageSource | None:
    """The images of a folder's run, if the source holds those and more."""
    images = record.get("images")
    if not images or images["count"] >= len(source) or not (images["limit"] or images["first"]):
        return None
    seed, sample = source.selection.seed, record.get("sample", ())
    with private_global_generators(seed=0):
        earlier = source.reopened(Selection(images["limit"], images["first"], seed, sample))
    return earlier if set(earlier.places) < set(source.places) else None


def set_aside(
    folder: RunFolder, store: AttackStore, places: Sequence[int], classes: Classes
) -> None:
    """Save each finished unit with its pictures. `places` are the images' among those given."""
    was = folder.record()["settings"]
    capped = (was["max_queries"] or UNLIMITED) < sent_so_far(folder) + 3 * REPEATS
    lines = folder.rows() if store.units else []
    pictures = {(int(row["index"]), int(row["target"] or NONE)): row for row in lines}
    for number, (rows, (_, values)) in enumerate(
        zip(store.parts, saved_units(folder), strict=True)
    ):
        searches = zip(rows.index.tolist(), rows.targets.tolist(), strict=True)
        names = [pictures[places[at], target]["adversarial"] for at, target in searches]
        files = [folder.file(name).read_bytes() if name else b"" for name in names]
        tensors, columns = saved_rows(rows)
        tensors["files"] = torch.frombuffer(bytearray(b"".join([*files, b" "])), dtype=torch.uint8)
        unlisted = {
            row: store.classes.name(predicted)
            for row, predicted in enumerate(rows.predicted.tolist())
            if classes.other is not None and predicted >= len(classes.names)
        }
        _aside(folder, number).save(tensors, columns | {
            **{key: values[key] for key in ("history", "tally", "accuracy")},
            "lengths": list(map(len, files)), "unlisted": unlisted,
            "budget": was["budget"], "capped": capped,
        })  # fmt: skip


def clear_finished_units(folder: RunFolder) -> None:
    """The second half of reopening. It is done again if it was interrupted."""
    if not folder.record().get("reopening"):
        return
    for path in folder.file(CHECKPOINTS).glob("unit-*.safetensors"):
        number = path.stem.removeprefix("unit-")
        if number.isdigit() and (saved := Checkpoint(folder, path.stem).load()):
            (counter := counter_of(folder, path.stem)).touch()
            write_count(counter, saved[1]["tally"]["sent"])
            path.unlink()
    folder.file("results.csv").unlink(missing_ok=True)
    folder.update(reopening=False)


def _aside(folder: RunFolder | None, number: int) -> Checkpoint:
    return Checkpoint(folder, f"earlier-{number}")


def forget_earlier(folder: RunFolder | None, number: int) -> None:
    if path := _aside(folder, number).path:
        path.unlink(missing_ok=True)


@dataclass(frozen=True)
class Earlier:
    """A unit as it ended before the top-up.

    Attributes:
        open: Per row, whether its search is to go on.
    """

    unit: FinishedUnit
    open: Tensor

    @classmethod
    def load(
        cls,
        folder: RunFolder | None,
        number: int,
        places: Tensor,
        originals: Tensor,
        needed: Tensor,
        method: Method,
        settings: AttackSettings,
    ) -> Earlier | None:
        """`places` are its images' in the run as it is now. Only the `needed` ones may go on."""
        if (saved := _aside(folder, number).load()) is None:
            return None
        tensors, values = saved
        rows, parts = restored_rows(*saved), tensors["files"][:-1].split(values["lengths"])
        files, own = (
            [part.numpy().tobytes() or None for part in parts],
            rows.index.unique(return_inverse=True)[1],
        )
        adversarial = originals[own]
        if rows.success.any():
            adversarial[rows.success] = decoded(filter(None, files))
        raised = settings.budget > values["budget"]
        gains = can_gain(rows, method, settings)
        # A success that was still improving bears no mark of having been cut off.
        short = rows.has_detail(Detail.CUT_OFF) | (rows.success & values["capped"]) | raised
        short |= rows.has_detail(Detail.LEFT_TO_OTHERS)
        rows = verdicts.distrusting(rows, [(gains & short & ~needed[own], Detail.LEFT_TO_OTHERS)])
        history = Logbook()
        history += values["history"]
        unit = FinishedUnit.joined(
            [replace(rows, index=places[own])], adversarial=adversarial, files=files,
            unlisted={int(row): name for row, name in values["unlisted"].items()},
            history=history, probes={}, stats=QueryStats(**values["tally"]),
            accuracy=Accuracy(**values["accuracy"]), failure=None,
        )  # fmt: skip
        return cls(unit, gains & short & needed[own])

    def stops(self, replays: bool) -> Tensor:
        """The others run for as long as they did, so that the open ones take the same path."""
        return ((self.unit.queries + 1) * replays).masked_fill(self.open, UNLIMITED)

    def merged(self, new: FinishedUnit, method: Method) -> FinishedUnit:
        """For each row, the better of the two outcomes."""
        old, count = self.unit, len(new)
        if count != len(old):  # it failed, or had not yet shown how many targets there are
            return new
        better = old.distance < new.distance if method.shrink else old.confidence > new.confidence
        kept = (old.success & better).where(new.success, old.success | ~self.open)
        chosen = torch.arange(count, device="cpu") + count * kept
        rows = Rows.joined([new, old]).taken(chosen)
        rows = replace(rows, queries=rows.queries.maximum(new.queries))
        overhead = dict(new.stats.overhead)
        overhead[LOST] = overhead.get(LOST, 0) - int(rows.queries.sum() - new.queries.sum())
        is_old, files = kept.tolist(), [*(new.files or [None] * count), *old.files]
        unlisted = {row: name for row, name in new.unlisted.items() if not is_old[row]}
        unlisted |= {
            r: old.unlisted[r] for r in compress(range(count), is_old) if r in old.unlisted
        }
        return FinishedUnit.joined(
            [rows], adversarial=torch.cat([new.adversarial, old.adversarial])[chosen],
            files=[files[at] for at in chosen.tolist()], unlisted=unlisted, history=new.history,
            probes=new.probes, stats=replace(new.stats, overhead=overhead),
            accuracy=new.accuracy, failure=new.failure,
        )  # fmt: skip


def with_unused_named(unit: FinishedUnit) -> FinishedUnit:
    overhead = dict(unit.stats.overhead)
    if unused := overhead.pop(LOST, 0):
        overhead[UNUSED] = overhead.get(UNUSED, 0) + unused
    return replace(unit, stats=replace(unit.stats, overhead=overhead))
