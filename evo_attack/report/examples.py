"""A success as the report shows it: the original, the attack, and the change between them."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from evo_attack.data.pictures import open_picture
from evo_attack.report.parts import LONGEST_SIDE, Card, Picture
from evo_attack.results.formatting import captions
from evo_attack.storage.folder import RunFolder

MOST_EXAMPLES, FEWEST_EXAMPLES = 12, 3
MOST_PIXELS = 8 * 224**2
"""Of all a page's examples, which then take some 3 MB."""
LARGEST_THUMBNAIL = 64


def examples_that_fit(shape: Sequence[int]) -> int:
    pixels = math.prod(min(side, LONGEST_SIDE) for side in shape[1:])
    return min(max(MOST_PIXELS // pixels, FEWEST_EXAMPLES), MOST_EXAMPLES)


def example(folder: RunFolder, row: dict[str, str], heading: str) -> Card:
    original, changed = (open_picture(folder.file(row[key])) for key in ("original", "adversarial"))
    difference = np.asarray(changed, float) - np.asarray(original)
    gain = 127 / max(np.abs(difference).max(), 1)
    magnified = Image.fromarray(np.rint(128 + gain * difference).astype(np.uint8))
    before, after = captions(row)
    if row["predicted_name"]:
        before, after = f"Original: {before}", f"Attack: {after}"
    change = f"The change, {gain:.0f} times stronger" if gain >= 1.5 else "The change"
    pictures = [
        Picture.of(original, before, "Original"),
        Picture.of(changed, after, "Attack"),
        Picture.of(magnified, change, "Change"),
    ]
    return Card(heading, pictures, is_photo=max(original.size) > LARGEST_THUMBNAIL)
