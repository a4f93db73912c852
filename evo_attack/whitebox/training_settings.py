"""The settings of adversarial training."""

from dataclasses import dataclass
from typing import Literal, get_args

from evo_attack.errors import InputError, parse_amount, require_choice, require_integer
from evo_attack.settings import require_confidence
from evo_attack.threats import Amount, parse_eps

Mode = Literal["plain", "mixed", "minmax", "fast", "trades", "fooling"]


@dataclass(frozen=True)
class Training:
    """How to train.

    Attributes:
        mode: `plain` trains on clean images; `mixed` on clean and FGSM images (Goodfellow et
            al.); `minmax` on PGD images (Madry et al.); `fast` on one long step from a random
            start (Wong et al.); `trades` on clean images, and against the change in the prediction
            under PGD (Zhang et al.); `fooling` on clean images, and on fooling images as one more
            class (Nguyen et al.).
        eps: The L-infinity bound to train against and to judge by, such as 8/255.
        epochs: The passes over the images; for `fooling`, in each round.
        alpha: For `mixed`, the weight of the clean loss.
        steps: For `minmax` and `trades`, the steps of the inner attack. For `minmax`, 1 is FGSM.
        warm_up: The share of the run over which the bound grows from 0 to eps.
        learning_rate: AdamW's rate rises to this over 40% of the run, and then falls to 0.
        weight_decay: AdamW's weight decay.
        batch_size: The images in each step.
        shift: Move the images at random by up to so many pixels.
        mirror: Flip half of the images from left to right.
        held_out: How many images are kept back to judge each epoch. By default a tenth, up
            to 1,000.
        judging_steps: The steps of the PGD that judges each epoch.
        beta: For `trades`, the weight of the change in the prediction.
        final_images: How many of the held-out images get APGD and a long search by queries,
            before and after training. By default as many as take about as long as the training,
            and at least 30; 0 leaves that out, as `fooling` does by default.
        rounds: For `fooling`, how often images are evolved and then trained on.
        fooling_budget: The most queries of each run that evolves them.
        fooling_runs: The runs of each encoding in a round.
        fooling_confidence: The probability at which a class counts as fooled.

    Raises:
        InputError: For a setting that is out of range.

    Example:
        >>> ea.Training("fast", eps="51/255").eps
        0.2
    """

    mode: Mode = "minmax"
    eps: Amount = "8/255"
    epochs: int = 10
    alpha: float = 0.5
    steps: int = 7
    warm_up: float = 0.2
    learning_rate: float = 0.005
    weight_decay: float = 0.01
    batch_size: int = 100
    shift: int = 0
    mirror: bool = False
    held_out: int | None = None
    judging_steps: int = 20
    beta: float = 6.0
    final_images: int | None = None
    rounds: int = 5
    fooling_budget: int = 10_000
    fooling_runs: int = 3
    fooling_confidence: float = 0.99

    def __post_init__(self) -> None:
        require_choice("mode", self.mode, get_args(Mode))
        object.__setattr__(self, "eps", parse_eps(self.eps))
        parse_amount("learning_rate", self.learning_rate)
        object.__setattr__(self, "beta", parse_amount("beta", self.beta))
        for name in ("epochs", "steps", "batch_size", "judging_steps", "rounds", "fooling_runs"):
            require_integer(name, getattr(self, name))
        require_integer("fooling_budget", self.fooling_budget, least=2)
        require_confidence(self.fooling_confidence or 0)
        require_integer("shift", self.shift, least=0)
        if self.held_out is not None:
            require_integer("held_out", self.held_out)
        if self.final_images is not None:
            require_integer("final_images", self.final_images, least=0)
        for name in ("alpha", "warm_up", "weight_decay"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} must lie in [0, 1], not {getattr(self, name)}.")

    @property
    def total_epochs(self) -> int:
        return self.epochs * (self.rounds if self.mode == "fooling" else 1)
