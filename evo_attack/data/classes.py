"""A model's class names, and the way from what a user wrote to a class index."""

import difflib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evo_attack.data.class_files import read_class_names
from evo_attack.errors import InputError, UnlistedClasses, listed, require_integer

if TYPE_CHECKING:
    from torch import Tensor

NONE = -1
"""In a column of classes: untargeted, or no valid answer. In `first_success`: there was none."""
FOOLING_CLASS = "fooling image"
"""The last class of a model that has been trained to reject them."""
OTHER_CLASS = "another class"
"""Stands for every class that a model's answers name and that is not listed before it."""
_NUMBER = re.compile(r"\+?[0-9]{1,9}([.,][0-9]+)?([eE]\+?0*[0-9])?")
"""Also as spreadsheets and `numpy.savetxt` write one: 3,0 or 1.2e+01."""


def _spelling(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


class Classes:
    """The names of a model's classes in the order of its outputs; empty where they are unknown.

    A name such as "tench, Tinca tinca" also answers to each of its parts, and to its alias.
    Letter case counts only where it tells two classes apart.
    """

    def __init__(self, names: Iterable[object] = (), aliases: Sequence[str] = ()) -> None:
        self.names = tuple(str(name) for name in names)
        self._aliases = aliases

    @classmethod
    def given(cls, classes: int | str | Path | Sequence[str]) -> Classes:
        """From a count, a list, a file, or text with commas between the names."""
        if isinstance(classes, str) and classes.isdecimal():
            classes = int(classes)
        if isinstance(classes, int):
            require_integer("The number of classes", classes, least=2)
            return cls(range(classes))
        if isinstance(classes, str) and "," in classes and not os.path.isfile(classes):  # noqa: PTH113
            return cls(name.strip() for name in classes.split(","))
        is_file = isinstance(classes, str | Path)
        return cls(read_class_names(Path(str(classes)).expanduser()) if is_file else classes)  # type: ignore[arg-type]

    def name(self, index: int) -> str:
        """The short name of a class, for display."""
        return self.names[index].split(",")[0] if 0 <= index < len(self.names) else str(index)

    def named(self, text: str) -> set[int]:
        """The classes that answer to this name."""
        spelling = _spelling(text)
        return self._exact.get(spelling) or self._in_any_case.get(spelling.casefold(), set())

    @property
    def count(self) -> int:
        """`OTHER_CLASS` is none of the model's own."""
        return len(self.names) - (self.other is not None)

    @cached_property
    def other(self) -> int | None:
        """The place of `OTHER_CLASS`, if the list is open."""
        return self.names.index(OTHER_CLASS) if OTHER_CLASS in self.names else None

    def indices(self, written: Sequence[str], where: str) -> list[int]:
        """The class that each name or number stands for. `where` names their origin in errors."""
        distinct = dict.fromkeys(written)
        # Numbers are names only if all are: a model's classes may be called 1, 2 and 5.
        all_named = all(map(self.named, distinct))
        found = {text: self._index(text, all_named, where) for text in distinct}
        return [found[text] for text in written]

    def has_word(self, text: str) -> bool:
        """Whether this names a class, and is no number."""
        return bool(self.named(text)) and not _NUMBER.fullmatch(text)

    def knows(self, text: str) -> bool:
        return bool(self.named(text) or _NUMBER.fullmatch(text))

    @property
    def are_words(self) -> bool:
        """False where the names are unknown, or only repeat the numbers."""
        return any(name not in (str(index), OTHER_CLASS) for index, name in enumerate(self.names))

    def counterparts(self, indices: list[int], names: list[str], same_count: bool) -> list[int]:
        """Another model's classes among these. Publishers word the same class differently."""
        matches = list(map(self.named, names))
        agreeing = sum(index in found for index, found in zip(indices, matches, strict=True))
        moved = any(found and i not in found for i, found in zip(indices, matches, strict=True))
        if same_count and (not moved or agreeing >= 0.9 * len(indices)):
            return indices
        return self.indices(names, "The run's classes")

    def places_in(self, other: Classes) -> list[int]:
        """For each of these classes, the one that has its name among the `other`; else NONE."""
        places = []
        for index, name in enumerate(self.names):
            known_as = (name, *self._aliases[index : index + 1], *name.split(","))
            found = next(filter(None, map(other.named, known_as)), set())
            # ImageNet has two cranes.
            places.append(index if index in found else min(found) if len(found) == 1 else NONE)
        return places

    @cached_property
    def _exact(self) -> dict[str, set[int]]:
        parts: dict[str, set[int]] = defaultdict(set)
        whole: dict[str, set[int]] = defaultdict(set)
        for index, name in [*enumerate(self.names), *enumerate(self._aliases)]:
            whole[_spelling(name)].add(index)
            for part in name.split(","):
                parts[_spelling(part)].add(index)
        return {**parts, **whole}

    @cached_property
    def _in_any_case(self) -> dict[str, set[int]]:
        folded: dict[str, set[int]] = defaultdict(set)
        for spelling, indices in self._exact.items():
            folded[spelling.casefold()] |= indices
        return dict(folded)

    def _index(self, text: str, numbers_are_names: bool, where: str) -> int:
        number = _NUMBER.fullmatch(text.strip())
        value = float(number[0].replace(",", ".")) if number else 0.5
        # 1,000 may be a thousand, so it is no way to write 1.
        if value.is_integer() and not numbers_are_names and not re.search(r",\d{3}$", text):
            return int(value)
        return self._index_of_word(text, where)

    def _index_of_word(self, text: str, where: str) -> int:
        if not self.names:
            raise UnlistedClasses(
                f"{where}: {text!r} is not a class number, and the model has no class names. "
                "Give the names in the model's order (class_names= or --class-names), or use the "
                "model's own predictions (labels='predicted' or --labels predicted)."
            )
        matches = sorted(self.named(text))
        if len(matches) > 1:
            raise InputError(f"{where}: {text!r} names classes {listed(matches)}. Use the number.")
        if not matches:
            close = difflib.get_close_matches(_spelling(text).casefold(), self._in_any_case)
            hint = f"Closest: {listed(close)}." if close else f"It has: {listed(self.names, 10)}."
            raise InputError(f"{where}: the model has no class {text!r}. {hint}")
        return matches[0]


class AnyClasses(Classes):
    """Takes any word for a class, and keeps the `words` that it was asked about."""

    def __init__(self) -> None:
        super().__init__()
        self.words: dict[str, int] = {}

    def knows(self, text: str) -> bool:
        return True

    def _index_of_word(self, text: str, where: str) -> int:
        return self.words.setdefault(text, len(self.words))


def require_known(indices: Tensor | None, classes: int, what: str) -> None:
    if indices is not None and (highest := int(indices.max())) >= classes:
        raise InputError(
            f"{what} name class {highest}, but the model's classes are 0 to {classes - 1}."
        )
