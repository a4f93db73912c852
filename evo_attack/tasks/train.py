"""A training run: its epochs, its checkpoints and its best weights."""

import copy
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from deap.tools import Logbook
from safetensors.torch import save_file
from torch import Generator, Tensor, nn

from evo_attack.data.classes import require_known
from evo_attack.data.loading import open_images
from evo_attack.data.sampling import Selection
from evo_attack.data.source import ImageSource
from evo_attack.errors import InputError, ModelError, described
from evo_attack.executors.progress import OnProgress, Progress
from evo_attack.models.borrowing import ModuleGuard, set_mode
from evo_attack.models.devices import choose_device
from evo_attack.models.exporting import MODEL_FILE, export
from evo_attack.models.model import Model
from evo_attack.models.session import Session
from evo_attack.oracle.answers import OutputKind
from evo_attack.randomness import derived_seed, private_global_generators
from evo_attack.results.base import Note, notes_of
from evo_attack.results.rounds import rounds_notes
from evo_attack.results.training import Trained
from evo_attack.results.training_notes import training_notes
from evo_attack.storage.checkpoints import Checkpoint, State, prefixed, under
from evo_attack.storage.folder import RunFolder
from evo_attack.storage.identity import code_identity, images_identity, model_identity
from evo_attack.tasks import yardstick
from evo_attack.whitebox import training
from evo_attack.whitebox.training_settings import Training

MOST_HELD_OUT = 1000
FEWEST_FINAL_IMAGES = 30
WEIGHTS = "weights.safetensors"


class TrainingRun:
    """Every step is seeded from its number, so a resumed run is the same as an unbroken one."""

    def __init__(
        self, model: Model, source: ImageSource, method: Training, seed: int, device: str | None
    ) -> None:
        network = model.network
        if not isinstance(network, nn.Module) or not any(
            w.requires_grad for w in network.parameters()
        ):
            raise InputError(f"{model.name} is not a torch module with weights to train.")
        held_out = method.held_out or max(1, min(MOST_HELD_OUT, len(source) // 10))
        if len(source) - held_out < 2:
            raise InputError(
                f"{len(source)} images are too few to train on with {held_out} held out."
            )
        self.given, self.source, self.method, self.seed = model, source, method, seed
        self.device = choose_device(device, network)
        self.identity = model_identity(model)
        self.network = copy.deepcopy(network)
        self.model = replace(
            model, network=self.network, format=replace(model.format, shape=source.shape)
        )
        # The copy is ours, so it is never given back.
        self.session = Session(self.model, self.device, guard := ModuleGuard(), compile=False)
        guard.release()
        self.kind = OutputKind(model.outputs)
        order = torch.randperm(len(source), generator=self._generator(0, device="cpu"))
        self.held_out, self.training = order[:held_out].sort().values, order[held_out:]
        passes = method.epochs * len(self.training) * training.passes_per_image(method)
        affordable = max(FEWEST_FINAL_IMAGES, passes // yardstick.PASSES_PER_IMAGE)
        usual = 0 if method.mode == "fooling" else affordable
        final_images = usual if method.final_images is None else method.final_images
        self.final_images = order[: min(held_out, final_images)]
        # Batches of nearly equal size: BatchNorm cannot train on a last batch of one.
        self.steps_per_epoch = min(
            -(-len(self.training) // method.batch_size), len(self.training) // 2
        )
        self.step, self.loss, self.best_epoch = 0, 0.0, 0
        self.best: dict[str, Tensor] = {}
        self.history = Logbook()
        self.rounds: list[dict[str, Any]] = []

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run(self, folder: RunFolder | None, progress: OnProgress | None) -> Trained:
        began, method, checkpoint = time.perf_counter(), self.method, Checkpoint(folder)
        self._prepare()
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimiser = torch.optim.AdamW(weights, weight_decay=method.weight_decay)
        if folder:
            folder.begin(
                model=self.identity,
                images=images_identity(self.source),
                method=asdict(method),
                settings={"seed": self.seed},
                code=code_identity(self.model),
            )
        saved = checkpoint.load()
        if not (folder and folder.finished):
            self.before = (saved and saved[1].get("before")) or self._judge_start(progress)
        if saved:
            self._restore(*saved)
        total, schedule = (n * self.steps_per_epoch for n in (method.total_epochs, method.epochs))
        if folder and folder.finished and self.step < total:
            raise folder.lost_checkpoint()
        while self.step < total:
            epoch, place = divmod(self.step, self.steps_per_epoch)
            if self._before_epoch(epoch, progress):
                checkpoint.save(*self._state())
            order = torch.randperm(
                len(self.training), generator=self._generator(1, epoch, device="cpu")
            )
            for batch in self.training[order].tensor_split(self.steps_per_epoch)[place:]:
                self._train_on(batch, (self.step % schedule + 0.5) / schedule)
                epoch_ends = self.step % self.steps_per_epoch == 0
                if epoch_ends:
                    self._judge()
                if epoch_ends or checkpoint.due:
                    checkpoint.save(*self._state())
                if progress:
                    progress(Progress(self.step / total, self._status(epoch)))
        if self._before_epoch(method.total_epochs, progress):
            checkpoint.save(*self._state())
        return self._finish(folder, began, progress)

    def _before_epoch(self, epoch: int, progress: OnProgress | None) -> bool:
        """It is also called after the last. Whether it has done work that is worth saving."""
        return False

    def _generator(self, *path: int, device: str | None = None) -> Generator:
        return Generator(device or self.device).manual_seed(derived_seed(self.seed, *path))

    def _scores(self, images: Tensor) -> Tensor:
        outputs = self.session.scores(images)
        if outputs.shape[1] > 1:  # an untrained network's logits may all start within [0, 1]
            self.kind.observe(outputs.detach())
        answers = self.kind.read(outputs)
        return answers.scores.where(answers.valid[:, None], torch.nan)

    def _batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self.source.take(indices.tolist())
        if labels is None:
            raise InputError("Training needs labels, and these images come with none.")
        require_known(labels, self.classes, "The labels")
        return images.to(self.device) / 255, labels.to(self.device)

    def _training_batch(self, indices: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        return self._batch(indices)

    @torch.no_grad()
    def _prepare(self) -> None:
        with private_global_generators(self.seed):
            images = self.source.take(self.training[: self.method.batch_size].tolist())[0]
            outputs = self.session.scores(images.to(self.device))
        if outputs.shape[1] > 1 and not outputs.any():  # a last layer that starts at zero
            self.kind = OutputKind("logits")
        self.kind.observe(outputs)
        self.classes = max(outputs.shape[1], 2)
        if (
            outputs.shape[1] == 1
            and self.kind.name == "probabilities"
            and self.model.outputs == "auto"
        ):
            raise InputError(
                "Say whether the model's one output is a logit or a probability (outputs)."
            )
        require_known(self.source.labels, self.classes, "The labels")

    def _train_on(self, batch: Tensor, done: float) -> None:
        generator = self._generator(2, self.step)
        with private_global_generators(derived_seed(self.seed, 3, self.step)):
            images, labels = self._training_batch(batch, generator)
            images = training.augmented(images, self.method, generator)
            # The inner attack meets the model as it will be deployed, and leaves BatchNorm alone.
            set_mode(self.network, False)
            attacked = training.attacked(self._scores, images, labels, self.method, done, generator)
            set_mode(self.network, True)
            loss = training.training_loss(self._scores, images, attacked, labels, self.method)
            self.optimiser.zero_grad()
            loss.backward()
        if not loss.isfinite():
            raise ModelError(f"The loss became NaN at step {self.step}. Try a lower learning_rate.")
        self.optimiser.param_groups[0]["lr"] = training.learning_rate(self.method, done)
        self.optimiser.step()
        self.step, self.loss = self.step + 1, self.loss + loss.item() / self.steps_per_epoch

    def _held_out_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self._batch, self.held_out.split(self.method.batch_size))

    def _accuracies(self) -> dict[str, float]:
        set_mode(self.network, False)
        with private_global_generators(derived_seed(self.seed, 4)):
            return training.accuracies(
                self._scores, self._held_out_batches(), self.method, self._generator(5)
            )

    def _judge_start(self, progress: OnProgress | None) -> dict[str, Any]:
        return self._accuracies() | (self._yardstick(progress, 0, "before training") or {})

    def _yardstick(
        self, progress: OnProgress | None, done: float, when: str
    ) -> dict[str, Any] | None:
        if len(self.final_images) == 0:
            return None

        def report(now: Progress) -> None:
            if progress:
                progress(Progress(done, f"{when}, {now.status}"))

        with private_global_generators(derived_seed(self.seed, 4)):
            images, labels = self.source.take(self.final_images.tolist())
        source = open_images(images, labels, self.model.format, self.model.classes, Selection())
        eps, device = self.method.eps, str(self.device)
        return yardstick.robust_accuracy(self.model, source, eps, self.seed, device, report)

    def _judge(self) -> None:
        self.history.record(epoch=len(self.history) + 1, loss=self.loss, **self._accuracies())
        self.loss = 0.0
        if self._is_best_so_far():
            self.best_epoch = len(self.history)
            self.best = {
                name: value.to("cpu", copy=True)
                for name, value in self.network.state_dict().items()
            }

    def _is_best_so_far(self) -> bool:
        measures = ["clean_accuracy"]
        measures = measures if self.method.mode == "plain" else ["pgd_accuracy", *measures]
        best = max(reversed(self.history), key=lambda line: [line[name] for name in measures])
        return best is self.history[-1]

    def _status(self, epoch: int) -> str:
        status = f"epoch {epoch + 1} of {self.method.total_epochs}"
        if self.history:
            status += ", clean {clean_accuracy:.1%}, PGD {pgd_accuracy:.1%}".format(
                **self.history[-1]
            )
        return status

    def _state(self) -> State:
        tensors = prefixed("weights", self.network.state_dict()) | prefixed("best", self.best)
        for number, moments in self.optimiser.state_dict()["state"].items():
            tensors |= prefixed(f"optimiser/{number}", moments)
        values = {"step": self.step, "loss": self.loss, "best_epoch": self.best_epoch}
        return tensors, values | {"history": list(self.history), "before": self.before}

    def _restore(self, tensors: dict[str, Tensor], values: dict) -> None:
        try:
            self.network.load_state_dict(under("weights", tensors))
        except RuntimeError as error:
            raise InputError(f"The checkpoint is of another network: {error}") from error
        state = self.optimiser.state_dict()
        for number in state["param_groups"][0]["params"]:
            if moments := under(f"optimiser/{number}", tensors):
                state["state"][number] = moments
        self.optimiser.load_state_dict(state)
        self.step, self.loss, self.best_epoch = values["step"], values["loss"], values["best_epoch"]
        self.best = under("best", tensors)
        self.history += values["history"]

    def _finish(
        self, folder: RunFolder | None, began: float, progress: OnProgress | None
    ) -> Trained:
        self.network.to("cpu", memory_format=torch.contiguous_format).load_state_dict(self.best)  # type: ignore[call-overload]
        self.network.zero_grad()
        set_mode(self.network, False)
        if folder and folder.finished:
            saved = folder.record()
            folder.require_unchanged(saved.get("files", {}))
            seconds, before, final = (saved["summary"][k] for k in ("seconds", "before", "final"))
            notes = [*notes_of(saved["summary"]), folder.read_back_note()]
        else:
            # Saved first: the attacks may take long, and the weights must not wait for them.
            notes = self._save_model(folder) if folder else []
            before, final = self.before, self._yardstick(progress, 1, "after training")
            notes += training_notes(self.history, self.best_epoch, self.method.mode, before, final)
            notes += rounds_notes(self.rounds, self.method) if self.rounds else []
            seconds = time.perf_counter() - began
        # Its spec names the weights that it started from, which workers must not load in its place.
        model = replace(self.model, spec=None)
        trained = Trained(
            model, self.method, self.history, self.best_epoch, len(self.held_out), before, final,
            notes, seconds, folder.path if folder else None, self.rounds,
        )  # fmt: skip
        if folder and not folder.finished:
            folder.update(
                files=folder.checksums(n for n in (WEIGHTS, MODEL_FILE) if folder.file(n).exists()),
                model=self.model.describe(),
                images=self.source.describe(),
                settings={"seed": self.seed},
                method=asdict(self.method),
                summary=trained.summary(),
            )
        return trained

    def _save_model(self, folder: RunFolder) -> list[Note]:
        """A note, if only the weights could be saved."""
        save_file({name: v.contiguous() for name, v in self.best.items()}, folder.file(WEIGHTS))
        folder.write_rows(self.history, "history.csv")
        if self.rounds:
            folder.write_rows(self.rounds, "rounds.csv")
        try:
            export(self.model, folder.file(MODEL_FILE))
        except OSError:
            raise
        except Exception as error:
            return [
                Note(
                    f"torch.export cannot trace this network ({described(error)[:200]}), so "
                    "there is no model.pt2. Load weights.safetensors in a file.py:factory.",
                    "not_exported",
                )
            ]
        return []
