"""Pictures in a grid with captions, such as an attack's successes at a glance."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from evo_attack.data.pictures import open_picture
from evo_attack.methods.query_only import Pixel
from evo_attack.methods.with_gradients import SparsePGD
from evo_attack.results.formatting import captions, within
from evo_attack.storage.folder import RunFolder

TILE_SIDE = 192
_GAP, _LINE_HEIGHT, _FONT_SIZE = 12, 17, 13


def enlarged(picture: Image.Image, side: int = TILE_SIDE) -> Image.Image:
    """About `side` pixels across; enlarged by whole steps, so that every pixel stays square."""
    longest = max(picture.size)
    if longest > 2 * side:
        size = (max(1, picture.width * side // longest), max(1, picture.height * side // longest))
        return picture.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    steps = max(1, round(side / longest))
    size = (picture.width * steps, picture.height * steps)
    return picture.convert("RGB").resize(size, Image.Resampling.NEAREST)


def save_sheet(
    path: Path, title: str, tiles: Sequence[tuple[Image.Image, Sequence[str]]], columns: int = 6
) -> None:
    """Tiles are pictures of one size, each with its lines of caption."""
    font = ImageFont.load_default(_FONT_SIZE)
    columns = max(1, min(columns, len(tiles)))
    width, height = tiles[0][0].size if tiles else (0, 0)
    width = max(width, 96)
    lines = max((len(caption) for _, caption in tiles), default=0)
    step_x, step_y = width + _GAP, height + lines * _LINE_HEIGHT + _GAP + 4
    top = 2 * _GAP + _LINE_HEIGHT
    sheet_width = max(columns * step_x + _GAP, int(font.getlength(title)) + 2 * _GAP)
    sheet = Image.new("RGB", (sheet_width, top + math.ceil(len(tiles) / columns) * step_y), "white")
    draw = ImageDraw.Draw(sheet)
    draw.text((_GAP, _GAP), title, "black", font)
    for place, (picture, caption) in enumerate(tiles):
        x, y = _GAP + place % columns * step_x, top + place // columns * step_y
        sheet.paste(picture, (x, y))
        for number, line in enumerate(caption):
            text = " ".join(line[:200].split())
            while len(text) > 4 and font.getlength(text) > width:
                text = text[:-4] + "..."
            draw.text((x, y + height + 3 + number * _LINE_HEIGHT), text, "black", font)
    sheet.save(path)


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
        if record["method"]["name"] in (Pixel.name, SparsePGD.name):
            _ring_changes(tile, original, changed)
        before, after = captions(row)
        caption = [
            *([f"was {before}", f"now {after}"] if row["predicted_name"] else []),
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
