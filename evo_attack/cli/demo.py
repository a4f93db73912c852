"""A first run on what ships with the package."""

from pathlib import Path

import evo_attack as ea
from evo_attack.cli.attack import print_result
from evo_attack.cli.audit import print_audit
from evo_attack.cli.fool import print_fooled
from evo_attack.cli.options import Output, load
from evo_attack.cli.terminal import output, plain, progress_bar
from evo_attack.fooling.encodings import CPPN, Direct
from evo_attack.methods.query_only import Pixel


def demo(*, out: Path | None = None) -> None:
    """Run all three jobs on small networks that ship with the package. Nothing is downloaded.

    Args:
        out: A new or empty folder for the results. By default a new one under runs/.
    """
    from evo_attack.storage.folder import run_folder

    objects, digits = (load(f"demo:{name}", None) for name in ("cifar10", "mnist"))
    with run_folder(Output(out).folder("demo"), "demo") as folder:
        assert folder is not None
        folder.begin()
        folder.update(parts=["pixel", "direct", "cppn", "audit"])
        with progress_bar("pixel") as progress:
            result = ea.attack(
                objects, "demo:cifar10", None, Pixel(), 200,
                limit=100, out=folder.path / "pixel", progress=progress,
            )  # fmt: skip
        print_result("1 pixel against demo:cifar10", result)
        for model, encoding in ((digits, Direct()), (objects, CPPN())):
            with progress_bar("fool") as progress:
                fooled = ea.fool(
                    model, None, encoding, 10_000,
                    confidence=0.99, out=folder.path / encoding.name, progress=progress,
                )  # fmt: skip
            print_fooled(f"\n{encoding.name} images for {model.name}", fooled, [])
        with progress_bar("audit") as progress:
            audit = ea.audit(
                objects, "demo:cifar10", max_queries=8000, out=folder.path / "audit",
                progress=progress,
            )  # fmt: skip
        output.print()
        print_audit(audit)
        page = ea.write_report(folder.path)
    output.print(
        plain(f"\nOpen {page}\nThen try your own: evo-attack audit MODEL IMAGES"), soft_wrap=True
    )
