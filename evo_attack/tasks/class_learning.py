"""Class names from a model's own answers, for one that answers by name and was given no list.

The model is asked once about each image. The list is then fixed: the classes that it named, those
that the user named, and one more that stands for all the others. An answer's top class and its
margin over the true one stay exact.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from evo_attack.data.classes import OTHER_CLASS, AnyClasses, Classes
from evo_attack.data.image_format import shape_of
from evo_attack.data.labels import to_indices
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, QueriesExhausted, UnlistedClasses, listed, warn
from evo_attack.models.model import Model
from evo_attack.models.records import Reading
from evo_attack.models.session import open_session
from evo_attack.oracle.counting import UNLIMITED, Oracle
from evo_attack.randomness import private_global_generators
from evo_attack.settings import EngineSettings
from evo_attack.storage.folder import RunFolder

Batches = Callable[[Model], Iterable[tuple[Tensor, Tensor | None]]]
"""Images to ask about, with any labels as that model's classes number them."""
MOST_NUMBERED = 2**16
_AT_A_TIME = 256


def _batches_of(source: ImageSource) -> Iterator[tuple[Tensor, Tensor | None]]:
    for start in range(0, len(source), _AT_A_TIME):
        yield source.read(start, min(start + _AT_A_TIME, len(source)))


class ClassLearner:
    """Holds a model, and replaces it by one with class names once they prove to be needed.

    Attributes:
        room: The queries that it may spend.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        engine: EngineSettings,
        room: int | None = None,
        wanted: Any = None,
        folders: Sequence[RunFolder | None] = (),
        key: str = "0",
    ) -> None:
        """`wanted` are classes to reach. The list is kept in the `folders`, under `key`."""
        self.model, self.room, self._batches, self._engine = model, room, batches, engine
        self._wanted, self._folders, self._key = wanted, list(filter(None, folders)), key
        for folder in self._folders:
            if not model.class_names and (saved := self._saved(folder).get(key)):
                self._adopt(**saved)

    def attempt[T](self, work: Callable[[Model], T], own_folders: bool = True) -> T:
        """The work, done again if it stopped for lack of class names.

        `own_folders`: the work begins its run in the `folders` themselves.
        """
        fresh = [folder for folder in self._folders if "identity" not in folder.record()]
        try:
            return work(self.model)
        except UnlistedClasses as error:
            is_module = isinstance(self.model.network, nn.Module)
            resumed = own_folders and len(fresh) < len(self._folders)
            if self.model.class_names or resumed or (is_module and not error.sent):
                raise
            for folder in fresh if own_folders else ():
                folder.forget_beginning()
            self._learn(error)
        return work(self.model)

    def _adopt(self, names: list[str], cost: int) -> None:
        self.model = replace(self.model, classes=Classes(names), learning_cost=cost)

    @staticmethod
    def _saved(folder: RunFolder) -> dict[str, Any]:
        return folder.record().get("learned_classes", {})

    def _learn(self, error: UnlistedClasses) -> None:
        if self.model.remote:
            logging.getLogger("evo_attack").info("Asking about each image once, for class names.")
        given, highest, oracle = AnyClasses(), -1, None
        model, room = (
            replace(self.model, classes=given),
            None if self.room is None else self.room - error.sent,
        )
        with (
            private_global_generators(seed=0),
            open_session(model, self._engine.device) as session,
            session.reader.listening() as heard,
        ):
            for images, labels in self._batches(model):
                if oracle is None:
                    oracle = Oracle(session, shape_of(images), self._engine, max_queries=room)
                    oracle.open(1, UNLIMITED)
                # One answer shows whether the model names its classes at all.
                for part in filter(len, images.tensor_split([] if heard else [1])):
                    _ask(oracle, part)
                    if not (heard and heard[0].entries):
                        raise error
                highest = highest if labels is None else max(highest, int(labels.max()))
        assert oracle is not None
        labelled = list(given.words)
        if self._wanted is not None and not (
            isinstance(self._wanted, str) and self._wanted in ("random", "all")
        ):
            wanted = to_indices(self._wanted, given)
            highest = highest if given.words else max(highest, int(wanted.max()))
        names = _names(heard, list(given.words), None if labelled else highest, error)
        _compare_with_labels(heard, labelled)
        learned = {"names": names, "cost": error.sent + oracle.sent}
        self._adopt(**learned)  # type: ignore[arg-type]
        for folder in self._folders:
            folder.update(learned_classes=self._saved(folder) | {self._key: learned})


class Subject(ClassLearner):
    """A model with its images, whose labels follow its classes."""

    def __init__(
        self, model: Model, open_for: Callable[[Model], ImageSource], *more: Any, **named: Any
    ) -> None:
        super().__init__(model, lambda own: _batches_of(open_for(own)), *more, **named)
        self._open_for, self._sources = open_for, dict[Model, ImageSource]()
        self.attempt(lambda _: self.source, own_folders=False)

    @property
    def source(self) -> ImageSource:
        if self.model not in self._sources:
            self._sources = {self.model: self._open_for(self.model)}
        return self._sources[self.model]


def _ask(oracle: Oracle, images: Tensor) -> None:
    try:
        oracle.outputs(images.to(oracle.device))
    except QueriesExhausted:
        raise InputError(
            "max_queries leaves no room to learn the class names, which takes a query per image. "
            "List them (class_names= or --class-names)."
        ) from None


def _names(
    heard: list[Reading], words: list[str], highest: int | None, error: UnlistedClasses
) -> list[str]:
    """`highest` is the highest class that the user gave by number, or -1."""
    if vector := heard[0].vector:  # each label names the class with the top score
        named = {own.leaders[0].number: own.entries[0].name for own in heard if own.entries}
        return [named.get(number) or str(number) for number in range(len(vector))]
    entries = [entry for reading in heard for entry in reading.entries]
    numbers = [entry.number for entry in entries if entry.number is not None]
    if len(numbers) == len(entries) and 0 <= min(numbers) <= max(numbers) < MOST_NUMBERED:
        named, count = {e.number: e.name for e in entries}, max(*numbers, highest or 0) + 1
        names = [named.get(number) or str(number) for number in range(min(count, MOST_NUMBERED))]
        if words and not Classes(names).are_words:
            raise error
    elif highest is not None and highest >= 0:
        raise InputError(
            f"The model answers with names such as {entries[0].name!r:.80}, and classes are given "
            "here by number. Use names, or list them in the numbers' order (class_names= or "
            "--class-names)."
        )
    else:
        names = sorted({entry.name or str(entry.number) for entry in entries} - {OTHER_CLASS})
    known = Classes(names)
    names += [word for word in words if not known.named(word)]
    return names if len(names) == 2 and _scores_one_class(heard) else [*names, OTHER_CLASS]


def _scores_one_class(heard: list[Reading]) -> bool:
    """Whether the score is always that of one of two classes, whichever the label is."""
    sides = {(own.entries[0][:2], (own.entries[0].score or 0) < 0.5) for own in heard}
    labels, lows = map(set, zip(*sides, strict=True))
    return all(own.size == 1 for own in heard) and len(sides) == len(labels) == len(lows) == 2


def _compare_with_labels(heard: list[Reading], labelled: list[str]) -> None:
    answered = sorted({entry.name for own in heard for entry in own.entries if entry.name})
    known = Classes(answered)
    if unheard := [word for word in labelled if not known.named(word)]:
        text = (
            f"No answer names the labels {listed(unheard)}. The model's are {listed(answered, 10)}."
        )
        if len(unheard) == len(labelled) and len(heard) > 1:
            raise InputError(f"{text} Give the labels the model's own names.")
        warn(f"{text} If those are spelt otherwise, their images count as already wrong.")
