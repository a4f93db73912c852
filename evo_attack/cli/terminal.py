"""What every command prints. Users' text is always printed as text, never as markup."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import IntEnum
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from evo_attack.errors import EvoAttackWarning

output = Console(highlight=False)
messages = Console(stderr=True, highlight=False)


class ExitCode(IntEnum):
    DONE = 0
    RUN_FAILED = 1
    BAD_INPUT = 2
    BELOW_GATE = 3
    INCONCLUSIVE = 4
    INTERRUPTED = 130


def plain(text: object) -> Text:
    return Text("".join(c if c.isprintable() or c == "\n" else "?" for c in str(text)))


def complain(kind: str, message: str) -> None:
    messages.print(Text.assemble((f"{kind}: ", "bold red"), plain(message)), soft_wrap=True)


WHOLE_WORD = 10
"""A table folds only words that are longer than this, such as paths."""


def print_table(title: str, rows: Iterable[Sequence[object]], headings: Sequence[str] = ()) -> None:
    table = Table(show_header=bool(headings), collapse_padding=len(headings) > 6)
    rows = list(rows)
    for place, heading in enumerate(headings or [""] * len(rows[0])):
        words = " ".join([heading, *(str(row[place]) for row in rows)]).split()
        longest = max(map(len, words), default=0)
        table.add_column(plain(heading), overflow="fold", min_width=min(longest, WHOLE_WORD))
    for row in rows:
        table.add_row(*map(plain, row))
    output.print(plain(title), style="bold", soft_wrap=True)
    output.print(table)


def print_closing(notes: Iterable[str], folder: object) -> None:
    for note in notes:
        output.print(Text.assemble(("Note: ", "yellow"), plain(note)), soft_wrap=True)
    output.print(plain(f"Saved in {folder}"), soft_wrap=True)


@contextmanager
def showing_warnings() -> Iterator[None]:
    """The package's own warnings and notices as plain sentences, the moment that they come."""
    with warnings.catch_warnings(action="always", category=EvoAttackWarning):
        usual = warnings.showwarning

        def show(message: Any, category: type[Warning], *details: Any, **more: Any) -> None:
            if issubclass(category, EvoAttackWarning):
                complain("Warning", str(message))
            else:
                usual(message, category, *details, **more)

        warnings.showwarning = show
        logger, handler = logging.getLogger("evo_attack"), _Notices()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        messages.print(plain(record.getMessage()), soft_wrap=True)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[Any], None]]:
    """A bar on standard error. What a model prints goes there too, so `--json` stays clean."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = (title, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), "{task.description}")
    bar = Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal)
    with bar, redirect_stdout(sys.stderr):
        task = bar.add_task("loading", total=None)
        yield lambda now: bar.update(task, total=1, completed=now.fraction, description=now.status)
