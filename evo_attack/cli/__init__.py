"""The command line: arguments, progress bars, tables and exit codes.

Its modules import the engine, and with it torch, only once a command runs.
"""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, Group

from evo_attack.cli.attack import attack_command
from evo_attack.cli.audit import audit
from evo_attack.cli.check import check
from evo_attack.cli.compare import compare, report
from evo_attack.cli.demo import demo
from evo_attack.cli.fool import fool
from evo_attack.cli.redraw import redraw
from evo_attack.cli.replay import replay
from evo_attack.cli.terminal import ExitCode, complain, showing_warnings
from evo_attack.cli.train import train
from evo_attack.errors import EvoAttackError, ModelError, is_out_of_memory
from evo_attack.methods import METHODS
from evo_attack.redaction import without_url_credentials

app = App(
    name="evo-attack",
    help="Learn how an image classifier fails. For models that you own or may test.",
    result_action="return_value",
)
_GROUPS: dict[str, list[Callable[..., object]]] = {
    "Start here": [demo, audit, check],
    "Attack by queries alone": [attack_command(m) for m in METHODS if not m.needs_gradients],
    "Attack with gradients": [attack_command(m) for m in METHODS if m.needs_gradients],
    "Fooling images": [fool, redraw],
    "Compare and defend": [compare, replay, train, report],
}
for _title, _commands in _GROUPS.items():
    _group = Group.create_ordered(_title)
    for _place, _command in enumerate(_commands):
        app.command(_command, group=_group, sort_key=_place)
app["--help"].group = app["--version"].group = Group.create_ordered("Options")
app["compare"].usage = "Usage: evo-attack compare [OPTIONS] MODEL [MODEL ...] IMAGES"


def main(arguments: Sequence[str] | None = None) -> None:
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        code = _run(arguments)
    finally:
        signal.signal(signal.SIGTERM, usual)
    if code == ExitCode.INTERRUPTED:
        sys.stderr.flush()
        os._exit(code)  # all is saved, and a stalled request must not hold the exit up
    if "triton" in sys.modules:  # which reports every object that outlives it as a leak
        gc.unfreeze()
    sys.exit(code)


def _run(arguments: Sequence[str] | None) -> int:
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        with showing_warnings():
            return command(*bound.args, **bound.kwargs) or ExitCode.DONE
    except CycloptsError as error:
        complain("Error", without_url_credentials(str(error)))
        return ExitCode.BAD_INPUT
    except EvoAttackError as error:
        complain("Error", "\n".join([str(error), *getattr(error, "__notes__", [])[-1:]]))
        return ExitCode.RUN_FAILED if isinstance(error, ModelError) else ExitCode.BAD_INPUT
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "Memory ran out. Take fewer images or classes at a time (--unit-size, --classes)."
        complain("Error", "\n".join([advice, *getattr(error, "__notes__", [])[-1:]]))
        return ExitCode.RUN_FAILED
    except KeyboardInterrupt as error:
        complain("Interrupted", getattr(error, "__notes__", ["There was nothing to save."])[-1])
        return ExitCode.INTERRUPTED
