"""Where one image's answer keeps its classes and scores, among plain lists and mappings.

An answer often says the same thing several times, as a label, a top score and a score per class.
Each way to read it is a `Reading`. The fullest is taken, provided that the others agree with it.
"""

import re
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from evo_attack.data.classes import Classes

_QUALIFIER = r"((top( ?k| ?\d+)?|pred|predicted|prediction|best|output|final|all|raw|max) )?"
_ROLES = {
    "label": _QUALIFIER + r"(label|class|classe|prediction|predicted|pred)s?( names?)?",
    "number": _QUALIFIER + r"(label|class|category|pred|predicted) (ids?|idx|index|indices)",
    "logit": _QUALIFIER + r"(class )?logits?",
    "score": _QUALIFIER + r"(class )?(scores?|log probs?|values?)",
    "share": _QUALIFIER
    + r"(class )?(conf|confidences?|proba?s?|probability|probabilities|likelihoods?|softmax"
    r"|percent|percentages?)( (scores?|percent|percentage|pct))?",
    "loose label": _QUALIFIER
    + r"((category|categories|tags?|display)( names?)?|names?|description|index|indices|idx"
    r"|results?|outputs?|top( ?k| ?\d+)?)",
    "wrapper": r"|data|classifications?|response",
    "aside": r"(.* )?(time|timings?|latency|duration|elapsed|ms|seconds|version|id|status|code"
    r"|width|height|size|threshold|success|ok|file|filename|model|message|timestamp)",
}
SCORE_ROLES = ("share", "score", "logit")
LABEL_ROLES = ("label", "number", "loose label")
_WRITTEN_NUMBER = re.compile(r"\s*(-?\d*\.\d+(?:[eE][-+]?\d+)?|-?\d+[eE]-\d+|\d+(?= ?%))( ?%)?\s*")
MOST_DEPTH = 12


class Unclear(Exception):
    """The message says what is unclear about an answer."""


class Entry(NamedTuple):
    """A class that an answer names, numbers, or both."""

    name: str | None
    number: int | None
    score: float | None = None


class Reading(NamedTuple):
    """Either a `vector` with a score per class in their order, or `entries`.

    Attributes:
        entries: Beside a vector, the label that came with it, if any.
        role: What the key of its scores says that they are; None under a key that says nothing.
    """

    path: str
    role: str | None
    vector: list[Any] | None = None
    entries: tuple[Entry, ...] = ()

    @property
    def form(self) -> tuple[str, bool]:
        return self.path, self.vector is None

    @property
    def size(self) -> int:
        """How many scores it has."""
        return len(self.vector or [entry for entry in self.entries if entry.score is not None])

    @property
    def leaders(self) -> list[Entry]:
        """The classes that tie for the top."""
        if self.vector is None:
            best = max(entry.score or 0 for entry in self.entries)
            return [entry for entry in self.entries if not (entry.score or 0) < best]
        best = max(self.vector)
        return [Entry(None, at) for at, score in enumerate(self.vector) if not score < best]


@lru_cache(maxsize=2**15)
def role_of(key: str) -> str | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", key[:80]).lower().strip()
    return next((role for role, form in _ROLES.items() if re.fullmatch(form, words)), None)


def place_of(entry: Entry, classes: Classes) -> int | None:
    """None if the list does not have it."""
    name, number = entry.name, entry.number
    found = classes.named(name) or classes.named(name.split(",")[0]) if name else set()
    if found:
        return number if number in found else min(found)
    if number is None or not 0 <= number < (classes.other or len(classes.names)):
        return None
    return number if name in (None, str(number)) or classes.names[number] == str(number) else None


def read_record(record: Any, classes: Classes, form: tuple[str, bool] | None) -> Reading:
    """`form` is that of the model's earlier answers, which have been checked already."""
    readings = list(_readings(record, "", "", classes))
    if kept := [reading for reading in readings if reading.form == form]:
        return kept[0]
    if not readings:
        raise Unclear("it holds no label or scores in a form that is known")
    # The same numbers may be a class and its score, or two scores.
    readings = list({reading.path: reading for reading in reversed(readings)}.values())[::-1]
    named = [reading for reading in readings if reading.role]
    vouched = [r for r in readings if r.role or any(_vouches(own, r, classes) for own in named)]
    if not named and len(readings) == 1:
        return readings[0]
    best = max(vouched, key=lambda r: (r.size, r.role == "logit", r.role == "score"), default=None)
    if best is None or (best.size == 0 and any(reading.size for reading in readings)):
        raise Unclear(f"its scores could be in {_paths([r for r in readings if r.size])}")
    if form is None and (others := [r for r in vouched if _agree(r, best, classes) is False]):
        raise Unclear(f"{_paths([best, *others])} do not agree on the top class")
    labels = [reading.leaders[0] for reading in vouched if reading.vector is None]
    return best._replace(entries=tuple(labels[:1])) if best.vector else best


def _paths(readings: list[Reading]) -> str:
    return " and ".join(f"`{reading.path or '@'}`" for reading in readings[:5])


def _vouches(named: Reading, other: Reading, classes: Classes) -> bool:
    """For numbers under a key that says nothing. A box may peak at the label by chance."""
    if other.vector and not (min(other.vector) >= 0 and abs(sum(other.vector) - 1) < 0.02):
        return False
    return bool(_agree(other, named, classes))


def _agree(one: Reading, other: Reading, classes: Classes) -> bool | None:
    """None where they cannot be compared."""
    if any(reading.vector and reading.size == 1 for reading in (one, other)):
        return None
    if one.vector and other.vector and one.size != other.size:
        return False
    for key in (lambda entry: place_of(entry, classes), lambda e: e.name, lambda e: e.number):
        first, second = ({*map(key, reading.leaders)} - {None} for reading in (one, other))
        if first and second:
            return bool(first & second)
    return None


def unwrapped(node: Any) -> Any:
    while isinstance(node, list) and len(node) == 1:
        node = node[0]
    return node


def _readings(node: Any, key: str, path: str, classes: Classes) -> Iterator[Reading]:
    node, role = unwrapped(node), role_of(key)
    if role == "aside" or path.count(".") > MOST_DEPTH:
        return
    if isinstance(node, dict):
        yield from _of_mapping(node, role, path, classes)
    elif isinstance(node, list):
        yield from _of_list(node, role, path, classes)
    elif not path or role == "wrapper":
        if (score := _number(node)) is None or type(node) is not float:
            yield from (Reading(path, role, None, (own,)) for own in filter(None, [_label(node)]))
        if score is not None:
            yield Reading(path, role, [score])


def _of_list(items: list[Any], role: str | None, path: str, classes: Classes) -> Iterator[Reading]:
    if pair := _pair(items):
        yield Reading(path, role or "score", None, (pair,))
    if items and set(map(type, items)) <= {int, float, bool}:
        yield Reading(path, role, items)
    elif items and all(item is None or _number(item) is not None for item in items):
        if None in items:
            raise Unclear("its scores hold null, which is how a server sends NaN")
        yield Reading(path, role, list(map(_number, items)))
    elif items and all(isinstance(item, str) for item in items):
        if role in ("wrapper", "label", "loose label"):
            yield Reading(path, role, None, (_label(items[0]),))  # type: ignore[arg-type]
    elif ranking := _ranking(items):
        yield Reading(path, ranking[1], None, ranking[0])
    elif not pair and len({type(item) for item in items}) > 1:
        for place, item in enumerate(items):
            yield from _readings(item, "", f"{path}[{place}]", classes)


def _ranking(items: list[Any]) -> tuple[tuple[Entry, ...], str] | None:
    """From a list with a class and its score in each item."""
    entries, role = list[Entry](), "score"
    for item in items:
        if isinstance(item, dict) and len(item) == 1 and not role_of(next(iter(item))):
            item = list(*item.items())
        entry = _pair(item) if isinstance(item, list) else None
        if isinstance(item, dict) and (entry := _label_in(item)):
            score, role = _score_in(item)
            if score is None:
                raise Unclear("it lists labels with no score, confidence or probability")
            entry = entry._replace(score=score)
        if entry is None:
            return None
        entries.append(entry)
    return (tuple(entries), role) if entries else None


def _pair(items: list[Any]) -> Entry | None:
    """(class, score), (score, name), or Keras's (id, name, score)."""
    if len(items) == 3 and all(isinstance(item, str) for item in items[:2]):
        items = items[1:]
    if len(items) != 2:
        return None
    label, score = items[::-1] if _number(items[1]) is None else items
    # JavaScript writes the probabilities 1.0 and 1e-9 as a whole number and a fraction.
    if type(label) is int and (type(score) is not float or (label == 1 and score < 1e-3)):
        return None
    entry = None if _number(label) is not None and type(label) is not int else _label(label)
    return entry._replace(score=_number(score)) if entry and _number(score) is not None else None


def _of_mapping(
    record: dict[str, Any], role: str | None, path: str, classes: Classes
) -> Iterator[Reading]:
    record = {key: unwrapped(value) for key, value in record.items()}
    known = [key for key in record if classes.has_word(key) and _number(record[key]) is not None]
    rest = {key: value for key, value in record.items() if key not in known}
    label, (score, score_role) = _label_in(rest), _score_in(rest)
    unexplained = {k: v for k, v in rest.items() if not role_of(k) and v is not None}
    by_class = _scores_by_class(record, known, unexplained, label, classes)
    if by_class and (score is None or len(by_class) > 1):
        entries = tuple(
            (_label(key) or Entry(key, None))._replace(score=by_class[key]) for key in by_class
        )
        yield Reading(path, role or ("score" if known else None), None, entries)
        if label:
            yield Reading(_joined(path, "label"), "label", None, (label._replace(score=score),))
    elif label:
        if score is None and (odd := [k for k, v in unexplained.items() if type(v) is float]):
            raise Unclear(f"`{odd[0]}` may or may not be the score of its label")
        yield Reading(path, score_role, None, (label._replace(score=score),))
    elif score is not None:
        if odd := [k for k, v in unexplained.items() if isinstance(v, str | int)]:
            raise Unclear(f"`{odd[0]}` may or may not be the label of its score")
        yield Reading(path, score_role, [score])
    lists = {key: value for key, value in rest.items() if isinstance(value, list)}
    if side_by_side := _side_by_side(lists):
        labels_key, scores_key, entries = side_by_side
        yield Reading(_joined(path, scores_key), role_of(scores_key), None, entries)
        rest = {key: value for key, value in rest.items() if key not in (labels_key, scores_key)}
    for key, value in rest.items():
        if isinstance(value, dict | list):
            # Beside a label or scores, a list of names is that of all the classes.
            is_names = isinstance(value, list) and all(map(_is_word, value))
            if not (is_names and (label or side_by_side)):
                # What is unclear under a key that says nothing is likely beside the point.
                with suppress(Unclear) if key in unexplained else nullcontext():
                    yield from list(_readings(value, key, _joined(path, key), classes))
        elif type(value) is float and role_of(key) in ("label", "loose label", "wrapper"):
            yield Reading(_joined(path, key), "score", [value])


def _scores_by_class(
    record: dict[str, Any],
    known: list[str],
    unexplained: dict[str, Any],
    label: Entry | None,
    classes: Classes,
) -> dict[str, float]:
    """Empty unless its keys are classes. Unknown ones may be a label and a score by other names."""
    numbers = {k: _number(record[k]) for k in (*known, *unexplained) if type(record[k]) is not bool}
    scores = {key: number for key, number in numbers.items() if number is not None}
    if label:
        return scores if {label.name, str(label.number)} & scores.keys() else {}
    aside = {
        key: own for key, own in record.items() if role_of(key) == "aside" and type(own) is float
    }
    if known or not scores:
        # Learning refuses such fields, so in an open list they are classes, such as "file".
        return scores | aside if known and classes.other is not None else scores
    has_parts = any(isinstance(value, dict | list) for value in record.values())
    is_mixed = {type(record[key]) for key in scores} == {int, float}
    adds_up = min(abs(sum(scores.values()) / whole - 1) for whole in (1, 100)) < 0.02
    if has_parts or len(scores) < len(unexplained) or (is_mixed and not adds_up):
        return {}
    fields = [key for key in record if role_of(key) and type(record[key]) is float]
    if fields and (aside or len(scores) > 1) and not classes.names:
        raise Unclear(f"`{fields[0]}` may or may not be one of its classes")
    return scores


def _side_by_side(lists: dict[str, list[Any]]) -> tuple[str, str, tuple[Entry, ...]] | None:
    """A list of classes and a list of their scores: the two keys, and the entries."""
    labels = [key for key in _with_roles(lists, LABEL_ROLES) if all(map(_label, lists[key]))]
    labels.sort(key=lambda key: not all(map(_is_word, lists[key])))
    for scores_key in _with_roles(lists, SCORE_ROLES):
        scores = list(map(_number, lists[scores_key]))
        for labels_key in labels:
            if scores and None not in scores and len(lists[labels_key]) == len(scores):
                pairs = zip(map(_label, lists[labels_key]), scores, strict=True)
                return labels_key, scores_key, tuple(e._replace(score=s) for e, s in pairs if e)
    return None


def _with_roles(record: dict[str, Any], roles: tuple[str, ...]) -> list[str]:
    return [key for role in roles for key in record if role_of(key) == role]


def _label_in(record: dict[str, Any]) -> Entry | None:
    """A loose key such as `name` counts only where no key says that it is the label."""
    found: dict[str, list[Entry]] = {role: [] for role in LABEL_ROLES}
    for key in _with_roles(record, LABEL_ROLES):
        value = record[key]
        if (entry := _label(value)) and (type(value) is not bool or role_of(key) == "label"):
            found[str(role_of(key))].append(entry)
    entries = found["number"] + (found["label"] or found["loose label"])
    if len(names := {entry.name for entry in found["label"] if entry.number is None}) > 1:
        raise Unclear(f"it has {len(names)} labels")
    name = next((entry.name for entry in entries if entry.number is None), None)
    numbered = next((entry for entry in entries if entry.number is not None), Entry(None, None))
    return Entry(name or numbered.name, numbered.number) if entries else None


def _score_in(record: dict[str, Any]) -> tuple[float | None, str]:
    for key in _with_roles(record, SCORE_ROLES):
        if record[key] is None:
            raise Unclear("its scores hold null, which is how a server sends NaN")
        if (score := _number(record[key])) is not None:
            return score, str(role_of(key))
    return None, "label"


def _label(value: Any) -> Entry | None:
    if isinstance(value, int):
        return Entry(None, int(value))
    if not isinstance(value, str) or not value.strip() or _number(value) is not None:
        return None
    text = value.strip()
    return Entry(text, int(text) if text.isdecimal() and len(text) < 10 else None)


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and _number(value) is None


def _number(value: Any) -> float | None:
    """Also one that is written as text, such as "0.93" or "93%"."""
    if isinstance(value, int | float):
        return value
    written = _WRITTEN_NUMBER.fullmatch(value) if isinstance(value, str) else None
    return float(written[1]) / (100 if written[2] else 1) if written else None


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
