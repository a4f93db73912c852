"""Pictures in a grid, each with a caption."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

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
