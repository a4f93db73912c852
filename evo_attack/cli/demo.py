"""A first run on what ships with the package."""

from pathlib import Path

from evo_attack.cli.attack import print_result
from evo_attack.cli.fool import print_fooled
from evo_attack.cli.options import Output
from evo_attack.cli.terminal import output, progress_bar
from evo_attack.methods import Pixel
from evo_attack.methods.encodings import CPPN, Direct


def demo(*, out: Path | None = None) -> None:
    """Attack and fool two small networks that ship with the package. Nothing is downloaded.

    Args:
        out: A new or empty folder for the results. By default a new one under runs/.
    """
    from evo_attack.api import attack, fool
    from evo_attack.runs.folder import run_folder

    with run_folder(Output(out).folder("demo"), "demo") as folder:
        assert folder is not None
        with progress_bar("pixel") as progress:
            result = attack(
                "demo:cifar10", "demo:cifar10", None, Pixel(), 200,
                limit=100, out=folder.path / "pixel", progress=progress,
            )  # fmt: skip
        print_result("1 pixel against demo:cifar10", result)
        for model, encoding in (("demo:mnist", Direct()), ("demo:cifar10", CPPN())):
            with progress_bar("fool") as progress:
                fooled = fool(
                    model, None, encoding, 10_000,
                    confidence=0.99, out=folder.path / encoding.name, progress=progress,
                )  # fmt: skip
            print_fooled(f"\n{encoding.name} images for {model}", fooled, [])
    output.print("\nOpen the pictures there. Then try your own: evo-attack pixel MODEL IMAGES")
