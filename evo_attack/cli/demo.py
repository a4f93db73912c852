"""A first run on what ships with the package."""

from pathlib import Path

from evo_attack.cli.attack import print_result
from evo_attack.cli.options import Output
from evo_attack.cli.terminal import output, progress_bar
from evo_attack.methods import Pixel


def demo(*, out: Path | None = None) -> None:
    """Attack a small CIFAR-10 network that ships with the package. Nothing is downloaded.

    Args:
        out: A new or empty folder for the results. By default a new one under runs/.
    """
    from evo_attack.api import attack

    folder = Output(out).folder("demo")
    with progress_bar("pixel") as progress:
        result = attack(
            "demo:cifar10",
            "demo:cifar10",
            None,
            Pixel(),
            200,
            limit=100,
            out=folder,
            progress=progress,
        )
    print_result("1 pixel against demo:cifar10", result)
    output.print("Open contact-sheet.png there. Then try your own: evo-attack pixel MODEL IMAGES")
