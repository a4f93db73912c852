"""A fooling run's pictures: its gallery, and its confidence over the generations."""

from evo_attack.data.pictures import open_picture
from evo_attack.report.figures import new_axes, save_figure
from evo_attack.report.sheets import enlarged, save_sheet
from evo_attack.runs.folder import RunFolder
from evo_attack.wording import percent

MOST_TILES = 100


def write_gallery(folder: RunFolder) -> None:
    rows, record = folder.rows(), folder.record()
    title = f"{record['encoding']['name']} images, and the confidence of {record['model']['name']}"
    if len(rows) > MOST_TILES:
        rows = sorted(rows, key=lambda row: -float(row["confidence"]))[:MOST_TILES]
        title += f" (the best {MOST_TILES})"
    tiles = [
        (
            enlarged(open_picture(folder.file(row["image"])), 160),
            [row["class_name"], percent(float(row["confidence"]))],
        )
        for row in rows
    ]
    save_sheet(folder.file("gallery.png"), title, tiles, columns=5 if len(tiles) <= 30 else 10)


def write_confidence_plot(folder: RunFolder) -> None:
    history = folder.rows("history.csv")
    generations = [int(line["generation"]) + 1 for line in history]
    # The logit scale shows 99% apart from 99.99%, but has no place for 0 or 1.
    least, median, most = (
        [min(max(float(line[name]), 1e-4), 1 - 1e-6) for line in history]
        for name in ("least", "median", "most")
    )
    axes = new_axes("Generation", "Confidence")
    axes.fill_between(generations, least, most, alpha=0.2, label="worst to best class")
    axes.plot(generations, median, label="median class", marker="o" if len(history) == 1 else "")
    axes.set_yscale("logit")
    ticks = [1e-4, 0.01, 0.5, 0.99, 0.9999, 0.999999]
    axes.set_yticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
    axes.minorticks_off()
    save_figure(axes, folder.file("confidence.png"))
