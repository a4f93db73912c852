"""An attack's successes at a glance, with rings around the changed pixels."""

import numpy as np
from PIL import Image, ImageDraw

from evo_attack.data.pictures import open_picture
from evo_attack.report.sheets import enlarged, save_sheet
from evo_attack.runs.folder import RunFolder
from evo_attack.wording import labelled_with, within

MOST_TILES = 36


def write_contact_sheet(folder: RunFolder) -> None:
    record = folder.record()
    fooled = [row for row in folder.rows() if row["adversarial"]]
    summary = record["summary"]
    title = f"{summary['threat']}: {summary['fooled']:,} of {summary['attacked']:,} fooled"
    title += f" {within(summary)}"
    if len(fooled) > MOST_TILES:
        title += f" (the first {MOST_TILES})"
    tiles = []
    for row in fooled[:MOST_TILES]:
        original, changed = (open_picture(folder.file(row[k])) for k in ("original", "adversarial"))
        tile = enlarged(changed)
        if "pixels" in record["method"]:
            _ring_changes(tile, original, changed)
        caption = [
            f"was {labelled_with(row['label_name'], row['clean_confidence'])}",
            f"now {labelled_with(row['predicted_name'], row['confidence'])}",
            f"{int(row['queries']):,} queries, image {row['name']}",
        ]
        tiles.append((tile, caption))
    save_sheet(folder.file("contact-sheet.png"), title, tiles)


def _ring_changes(tile: Image.Image, original: Image.Image, changed: Image.Image) -> None:
    differs = np.atleast_3d(np.asarray(original) != np.asarray(changed)).any(2)
    scale = tile.width / changed.width
    radius = scale + 4
    draw = ImageDraw.Draw(tile)
    for y, x in (np.argwhere(differs) + 0.5) * scale - 0.5:
        # White inside red shows on any background.
        for colour, reach in (("red", radius + 1), ("white", radius - 1)):
            box = (x - reach, y - reach, x + reach, y + reach)
            draw.ellipse(box, outline=colour, width=2 if colour == "red" else 1)
