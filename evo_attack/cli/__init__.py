"""The command line: arguments, progress bars, tables and exit codes.

Its modules import the engine, and with it torch, only once a command runs.
"""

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
    sys.exit(_run(arguments))


def _run(arguments: Sequence[str] | None) -> int:
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False)
        with showing_warnings():
            return command(*bound.args, **bound.kwargs) or ExitCode.DONE
    except CycloptsError:  # which has printed itself
        return ExitCode.BAD_INPUT
    except EvoAttackError as error:
        complain("Error", str(error))
        return ExitCode.RUN_FAILED if isinstance(error, ModelError) else ExitCode.BAD_INPUT
    except KeyboardInterrupt:
        complain("Interrupted", "The work units that had finished are in the run folder.")
        return ExitCode.INTERRUPTED
