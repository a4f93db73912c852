"""The command line: arguments, progress bars, tables and exit codes.

Its modules import the engine, and with it torch, only once a command runs.
"""

import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError

from evo_attack.cli.attack import attack_command
from evo_attack.cli.check import check
from evo_attack.cli.compare import compare, report
from evo_attack.cli.demo import demo
from evo_attack.cli.fool import fool, redraw
from evo_attack.cli.replay import replay
from evo_attack.cli.terminal import ExitCode, complain, showing_warnings
from evo_attack.cli.train import train
from evo_attack.errors import EvoAttackError, ModelError
from evo_attack.methods import METHODS

app = App(
    name="evo-attack",
    help="Learn how an image classifier fails. For models that you own or may test.",
    result_action="return_value",
)
app.command(demo)
app.command(check)
for _method in METHODS:
    app.command(attack_command(_method), name=_method.name)
for _command in (fool, redraw, compare, replay, train, report):
    app.command(_command)


def main(arguments: Sequence[str] | None = None) -> None:
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = _run(arguments)
    finally:
        signal.signal(signal.SIGTERM, usual)
    if code == ExitCode.INTERRUPTED:
        sys.stderr.flush()
        os._exit(code)  # all is saved, and a stalled request must not hold the exit up
    sys.exit(code)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False)
        with showing_warnings():
            return command(*bound.args, **bound.kwargs) or ExitCode.DONE
    except CycloptsError:  # which has printed itself
        return ExitCode.BAD_INPUT
    except EvoAttackError as error:
        complain("Error", "\n".join([str(error), *getattr(error, "__notes__", [])[-1:]]))
        return ExitCode.RUN_FAILED if isinstance(error, ModelError) else ExitCode.BAD_INPUT
    except KeyboardInterrupt as error:
        complain("Interrupted", getattr(error, "__notes__", ["There was nothing to save."])[-1])
        return ExitCode.INTERRUPTED
