"""A model's class names, and the way from what a user wrote to a class index."""

import difflib
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from evo_attack.errors import InputError, listed, require_integer

if TYPE_CHECKING:
    from torch import Tensor

NONE = -1
"""In a column of classes: untargeted, or no valid answer. In `first_success`: there was none."""
FOOLING_CLASS = "fooling image"
"""The last class of a model that has been trained to reject them."""
_NUMBER = re.compile(r"\+?[0-9]{1,9}([.,][0-9]+)?([eE]\+?0*[0-9])?")
"""Also as spreadsheets and `numpy.savetxt` write one: 3,0 or 1.2e+01."""


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


class Classes:
    """The names of a model's classes in the order of its outputs; empty where they are unknown.

    A name such as "tench, Tinca tinca" also answers to each of its parts, and to its alias.
    """

    def __init__(self, names: Iterable[object] = (), aliases: Sequence[str] = ()) -> None:
        self.names = tuple(str(name) for name in names)
        self._aliases = aliases

    @classmethod
    def given(cls, classes: int | str | Path | Sequence[str]) -> "Classes":
        """From a count, a list, a file, or text with commas between the names."""
        if isinstance(classes, str) and classes.isdecimal():
            classes = int(classes)
        if isinstance(classes, int):
            require_integer("The number of classes", classes, least=2)
            return cls(range(classes))
        if isinstance(classes, str) and "," in classes:
            return cls(name.strip() for name in classes.split(","))
        return cls(_read_names(Path(classes)) if isinstance(classes, str | Path) else classes)

    def name(self, index: int) -> str:
        """The short name of a class, for display."""
        return self.names[index].split(",")[0] if 0 <= index < len(self.names) else str(index)

    def find(self, name: str) -> int | None:
        """The first class that a server's name for it, or else its number, stands for."""
        found = self._lookup.get(_key(name)) or self._lookup.get(_key(name.split(",")[0]))
        if found:
            return min(found)
        return int(name) if name.isdecimal() and int(name) < len(self.names) else None

    def indices(self, written: Sequence[str], where: str) -> list[int]:
        """The class that each name or number stands for. `where` names their origin in errors."""
        distinct = dict.fromkeys(written)
        # Numbers are names only if all are: a model's classes may be called 1, 2 and 5.
        all_named = all(_key(text) in self._lookup for text in distinct)
        found = {text: self._index(text, all_named, where) for text in distinct}
        return [found[text] for text in written]

    def has_word(self, text: str) -> bool:
        """Whether this names a class, and is no number."""
        return _key(text) in self._lookup and not _NUMBER.fullmatch(text)

    def knows(self, text: str) -> bool:
        return _key(text) in self._lookup or bool(_NUMBER.fullmatch(text))

    @property
    def are_words(self) -> bool:
        """False where the names are unknown, or only repeat the numbers."""
        return any(name != str(index) for index, name in enumerate(self.names))

    def counterparts(self, indices: list[int], names: list[str], same_count: bool) -> list[int]:
        """Another model's classes among these. Publishers word the same class differently."""
        matches = [self._lookup.get(_key(name), set()) for name in names]
        agreeing = sum(index in found for index, found in zip(indices, matches, strict=True))
        moved = any(found and i not in found for i, found in zip(indices, matches, strict=True))
        if same_count and (not moved or agreeing >= 0.9 * len(indices)):
            return indices
        return self.indices(names, "The run's classes")

    def places_in(self, other: "Classes") -> list[int]:
        """For each of these classes, the one that has its name among the `other`; else NONE."""
        places = []
        for index, name in enumerate(self.names):
            known_as = (name, *self._aliases[index : index + 1], *name.split(","))
            matches = (other._lookup.get(_key(text), ()) for text in known_as)
            found = next(filter(None, matches), ())
            # ImageNet has two cranes.
            places.append(index if index in found else min(found) if len(found) == 1 else NONE)
        return places

    @cached_property
    def _lookup(self) -> dict[str, set[int]]:
        parts: dict[str, set[int]] = defaultdict(set)
        whole: dict[str, set[int]] = defaultdict(set)
        for index, name in [*enumerate(self.names), *enumerate(self._aliases)]:
            whole[_key(name)].add(index)
            for part in name.split(","):
                parts[_key(part)].add(index)
        return {**parts, **whole}

    def _index(self, text: str, numbers_are_names: bool, where: str) -> int:
        number = _NUMBER.fullmatch(text.strip())
        value = float(number[0].replace(",", ".")) if number else 0.5
        # 1,000 may be a thousand, so it is no way to write 1.
        if value.is_integer() and not numbers_are_names and not re.search(r",\d{3}$", text):
            return int(value)
        if not self.names:
            raise InputError(
                f"{where}: {text!r} is not a class number, and the model has no class names. "
                "Give the names in the model's order (class_names= or --class-names), or use the "
                "model's own predictions (labels='predicted' or --labels predicted)."
            )
        matches = sorted(self._lookup.get(_key(text), ()))
        if len(matches) > 1:
            raise InputError(f"{where}: {text!r} names classes {listed(matches)}. Use the number.")
        if not matches:
            close = difflib.get_close_matches(_key(text), self._lookup)
            hint = f"Closest: {listed(close)}." if close else f"It has: {listed(self.names, 10)}."
            raise InputError(f"{where}: the model has no class {text!r}. {hint}")
        return matches[0]


def require_known(indices: "Tensor | None", classes: int, what: str) -> None:
    if indices is not None and (highest := int(indices.max())) >= classes:
        raise InputError(
            f"{what} name class {highest}, but the model's classes are 0 to {classes - 1}."
        )


def _read_names(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        names = json.loads(text) if path.suffix.lower() == ".json" else text.strip().splitlines()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read class names from {path} as UTF-8: {error}") from error
    if isinstance(names, dict):  # Hugging Face's config.json, or TorchServe's index_to_name.json
        table = names.get("id2label", names)
        names = [table.get(str(index)) for index in range(len(table))]
        names = [name[-1] if isinstance(name, list) and name else name for name in names]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path} must hold a list of class names.")
    names = [name.strip() for name in names]
    if "" in names or len(names) < 2:
        raise InputError(f"{path} must hold one name per class, with no empty line between them.")
    return names
