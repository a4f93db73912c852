"""The command that draws saved CPPN genomes again."""

from pathlib import Path

from evo_attack.cli.terminal import print_closing, progress_bar
from evo_attack.errors import InputError, listed, require_integer


def redraw(
    source: Path,
    out: Path,
    /,
    *,
    width: int = 2048,
    height: int | None = None,
    classes: str | None = None,
) -> None:
    """Draw saved CPPN genomes at any size.

    Args:
        source: A run folder of the cppn encoding, or one .json file from its genomes.
        out: For a run, the folder to write a PNG per class in; for a genome, the PNG. No picture
            is overwritten.
        width: In pixels.
        height: By default the same as the width.
        classes: Of a run, the classes to draw, by number or name, with commas between.
    """
    require_integer("width", width)
    if source.is_dir():
        genomes = {out / name: path for name, path in _genomes_of(source, classes).items()}
    elif classes is not None:
        raise InputError(f"--classes applies to a run folder, and {source} is none.")
    elif out.suffix.lower() != ".png":
        raise InputError(f"{out} must end in .png.")
    else:
        genomes = {out: source}
    if taken := [picture for picture in genomes if picture.exists()]:
        raise InputError(f"A picture is never overwritten, and these exist: {listed(taken)}.")
    import cppn
    from evo_attack.data.pictures import to_picture
    from evo_attack.executors.progress import Progress

    with progress_bar("redraw") as progress:
        for done, (picture, genome) in enumerate(genomes.items()):
            progress(Progress(done / len(genomes), genome.stem))
            try:
                drawn = cppn.render(cppn.load(genome), width if height is None else height, width)
                picture.parent.mkdir(parents=True, exist_ok=True)
                with picture.open("xb") as file:
                    to_picture(drawn[0]).save(file, "PNG")
            except (ValueError, OSError) as error:
                raise InputError(str(error)) from error
    print_closing([], out)


def _genomes_of(path: Path, classes: str | None) -> dict[Path, Path]:
    """By the name of each one's picture. Those of several runs get a folder for each run."""
    from evo_attack.data.classes import Classes
    from evo_attack.storage.folder import RunFolder

    folder, genomes = RunFolder(path), {}
    for part in folder.finished_record().get("parts", ["."]):
        run = RunFolder(folder.file(part))
        record = run.finished_record()
        rows = [row for row in run.rows() if row["genome"]] if "encoding" in record else []
        if rows and classes is not None:
            names = [name.strip() for name in classes.split(",")]
            wanted = Classes(record.get("class_names", ())).indices(names, "--classes")
            for missing in set(wanted) - {int(row["class"]) for row in rows}:
                raise InputError(f"The run in {run.path} did not evolve class {missing}.")
            rows = [row for row in rows if int(row["class"]) in wanted]
        for genome in (run.file(row["genome"]) for row in rows):
            genomes[Path(Path(part).name, f"{genome.stem}.png")] = genome
    if not genomes:
        raise InputError(f"{path} holds no genomes. Only a run of --encoding cppn can be redrawn.")
    return genomes
