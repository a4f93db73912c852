"""How an audit shares its queries and its minutes among its steps."""

import math
import time
from typing import Any

from evo_attack.results.least_changes import THOROUGH_BUDGET
from evo_attack.storage.folder import RunFolder
from evo_attack.tasks.audit_effort import SECONDS_PER_GENERATION, Effort
from evo_attack.tasks.audit_fooling import FOOLING_PART, fooling_budget
from evo_attack.tasks.trials import TrialRunner, Turn

LEAST_BUDGET = 12
SPARE_SHARE, MOST_SPARE = 0.03, 300
"""Left unplanned, for retries and for knowing the model again."""
WORTH_A_FRESH_START = 1.5
FOOLING_SHARE_OF_TIME = 1 / 8


class Budgets:
    """Each is decided once for each top-up, and kept in the `plan` for a resumed audit.

    Attributes:
        fooling_sent: What the fooling images have cost so far.
    """

    def __init__(
        self,
        allowance: int,
        effort: Effort,
        plan: dict[str, Any],
        runner: TrialRunner,
        folder: RunFolder | None,
    ) -> None:
        self.allowance, self._effort, self._plan = allowance, effort, plan
        self._runner, self._folder = runner, folder
        self._top_ups = folder.top_ups if folder else 0
        self.fooling_sent = runner.sent_by(FOOLING_PART)
        self._began = time.perf_counter(), self.sent

    @property
    def sent(self) -> int:
        return self.allowance - self.for_attacks + self._runner.sent(after=self._runner.latest)

    @property
    def for_attacks(self) -> int:
        """What they may send together."""
        return self.allowance - self._plan["check"]["queries"] - self.fooling_sent

    @property
    def fooling_room(self) -> int:
        return self.allowance - self.sent + self.fooling_sent

    def for_fooling(self) -> int:
        in_time = self.fooling_sent + FOOLING_SHARE_OF_TIME * self._in_time()
        return self._kept(
            FOOLING_PART, int(min(fooling_budget(self.allowance), self.fooling_room, in_time))
        )

    def for_each_image(self, turn: Turn, places: list[int], share: float) -> int:
        """From a share of what is left. 0 leaves the step out."""
        earlier = self._plan.get("budgets", {}).get(turn.part, {"budget": 0, "images": []})
        before, old = earlier["budget"], len(set(places) & set(earlier["images"]))
        spare = min(SPARE_SHARE * self.allowance, MOST_SPARE)
        left = max(self.allowance - self.sent - spare, 0)
        # A gradient search cannot go on from its answers, and so begins again.
        paid = old * before * (turn.entry.sees != "gradients")
        budget = (share * min(left, self._in_time()) + paid) / max(len(places), 1)
        most = max(THOROUGH_BUDGET, 2 * self.allowance / len(turn.subject.source))
        if self._effort.minutes is not None:
            most = min(most, before + share * self._effort.seconds_left / SECONDS_PER_GENERATION)
        budget = int(min(budget, most))
        if budget < LEAST_BUDGET:
            budget = LEAST_BUDGET * (LEAST_BUDGET * len(places) <= left)
        if not places or (not paid and budget < WORTH_A_FRESH_START * before):
            budget = 0
        return self._kept(turn.part, budget, places)

    def _kept(self, part: str, budget: int, images: list[int] | None = None) -> int:
        """The budget that was decided before an interruption, and never less than a former one."""
        decided = self._plan.setdefault("budgets", {})
        earlier = decided.get(part, {"budget": 0, "top_ups": None})
        if earlier["top_ups"] != self._top_ups and not (self._folder and self._folder.finished):
            budget = max(budget, earlier["budget"])
            earlier = decided[part] = {"budget": budget, "top_ups": self._top_ups, "images": images}
            if budget:
                self.save_plan()
        return earlier["budget"]

    def _in_time(self) -> float:
        """The queries that the minutes have left, at the pace so far."""
        effort, (began, sent) = self._effort, self._began
        if effort.minutes is None:
            return math.inf
        if self.sent == sent:  # the first step may take gradients, at about two queries each
            return effort.seconds_left * self.allowance / (2 * 60 * effort.minutes)
        return effort.seconds_left * (self.sent - sent) / (time.perf_counter() - began)

    def save_plan(self) -> None:
        if self._folder:
            self._plan["seconds"] = self._effort.seconds
            self._folder.describe(plan=self._plan)
