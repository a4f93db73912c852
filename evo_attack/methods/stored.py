"""Methods and encodings from their record in a run folder. A user's code is never imported."""

from dataclasses import dataclass, fields
from typing import Any

from evo_attack.fooling.encodings import ENCODINGS
from evo_attack.methods import METHODS


@dataclass(frozen=True)
class Stored:
    """Stands in for a user's own class, of which the folder has only the description."""

    description: dict[str, Any]

    @property
    def name(self) -> str:
        return self.description["name"]

    def describe(self) -> dict[str, Any]:
        return self.description

    def __getattr__(self, name: str) -> Any:
        try:
            value = vars(self)["description"][name]
        except KeyError:
            raise AttributeError(
                f"The run folder has no {name} for it. Use the class itself."
            ) from None
        return Stored(value) if name == "threat" else value

    def __str__(self) -> str:
        return self.description.get("text", self.name)


def restored(description: dict[str, Any]) -> Any:
    settings = dict(description)
    built_in: list[Any] = [*METHODS, *ENCODINGS.values()]
    kind = {kind.name: kind for kind in built_in}.get(settings.pop("name"))
    if kind is None or settings.keys() - {field.name for field in fields(kind)}:
        return Stored(description)
    return kind(**settings)
