"""Where an attack's finished units go: into memory, and into the run folder if there is one."""

from dataclasses import replace
from pathlib import PurePosixPath

import torch
from torch import Tensor

from evo_attack.classes import Classes
from evo_attack.data.pictures import read_png, save_png
from evo_attack.data.source import ImageSource
from evo_attack.results import NONE, Rows, Status
from evo_attack.runs.folder import RunFolder, file_stem
from evo_attack.runs.unit import Finished


class AttackStore:
    def __init__(self, source: ImageSource, classes: Classes, folder: RunFolder | None) -> None:
        self._source, self._classes, self._folder = source, classes, folder
        self.parts: list[Rows] = []
        self._places: list[Tensor] = []
        self._images: list[Tensor] | None = [] if folder is None or source.in_memory else None

    def add(self, finished: Finished) -> None:
        given = self._source.place_among_given(finished.rows.index)
        self.parts.append(replace(finished.rows, index=given))
        self._places.append(finished.rows.index)
        if self._images is not None:
            self._images.append(finished.adversarial)
        if self._folder is not None:
            # Pictures first: a row never names a file that is not there.
            places = range(len(finished.rows))
            self._folder.append_rows([self._save(self._folder, finished, at) for at in places])

    def adversarial(self) -> Tensor:
        if self._images is not None:
            self._images = [torch.cat(self._images)] if len(self._images) > 1 else self._images
            return self._images[0]
        assert self._folder is not None
        images = self._source.images(0, len(self._source))[torch.cat(self._places)]
        for place, row in enumerate(self._folder.rows()):
            if row["adversarial"]:
                images[place] = read_png(self._folder.file(row["adversarial"]))
        return images

    def _save(self, folder: RunFolder, finished: Finished, place: int) -> dict[str, object]:
        rows = self.parts[-1]
        index, target = int(rows.index[place]), int(rows.targets[place])
        name = self._source.names[int(finished.rows.index[place])]
        original = adversarial = ""
        if rows.status[place] == Status.FOOLED:
            stem = f"{index:06d}"
            if name != str(index):
                stem += f"-{file_stem(PurePosixPath(name).stem)}"
            original = f"original/{stem}.png"
            adversarial = f"adversarial/{stem}{'' if target == NONE else f'-to-{target}'}.png"
            save_png(finished.originals[place], folder.new_file(original))
            save_png(finished.adversarial[place], folder.new_file(adversarial))
        return {
            "index": index,
            "name": name,
            "status": rows.status[place].value,
            "detail": rows.detail[place],
            "queries": int(rows.queries[place]),
            **self._class_cells("label", rows.labels[place]),
            **self._class_cells("target", rows.targets[place]),
            "correct": int(rows.correct[place]),
            **self._class_cells("clean_predicted", rows.clean_predicted[place]),
            "clean_confidence": _number(rows.clean_confidence[place]),
            **self._class_cells("predicted", rows.predicted[place]),
            "confidence": _number(rows.confidence[place]),
            "distance": _number(rows.distance[place]),
            "distortion": _number(rows.distortion[place]),
            "original": original,
            "adversarial": adversarial,
        }

    def _class_cells(self, column: str, value: Tensor) -> dict[str, object]:
        index = int(value)
        cells = ("", "") if index == NONE else (index, self._classes.name(index))
        return dict(zip((column, f"{column}_name"), cells, strict=True))


def _number(value: Tensor) -> str:
    return "" if value.isnan() else f"{float(value):.7g}"
