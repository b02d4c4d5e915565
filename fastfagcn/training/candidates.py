"""The models that `--model auto` tries, and what a run folder records about the choice among them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from fastfagcn.data import Dataset
from fastfagcn.sampling.model_input import is_mostly_zero
from fastfagcn.training import ranks
from fastfagcn.training.edges import has_direction
from fastfagcn.training.memory import can_sort_edges, has_room
from fastfagcn.training.settings import Settings, make_settings, preset_settings

WITHOUT_GRAPH, DIRECTED = "mlp", "directed-residual"
# The most optimisation steps in each candidate's trial. FAGCN gets its whole default training, so the choice
# never validates worse than FAGCN alone. The others cost more for each step, or need fewer.
TRIAL_STEPS = {"fagcn": 500, "deep-fagcn": 200, "residual": 100, DIRECTED: 70, WITHOUT_GRAPH: 200}
# A trial in mini-batches has at least this many epochs, however many steps they take.
_LEAST_EPOCHS = 5
# If a smaller share of the nodes trains, labels are few, and the paper's settings for that case are tried.
_FEW_LABELS = 0.2


@dataclass(frozen=True)
class Candidate:
    """A model to try on the first run's split, for at most `budget` epochs.

    `val` is None until its trial has ended, and if that failed. Only the model without the graph has a `test`
    score, which is reported as a baseline.
    """

    name: str
    settings: Settings
    budget: int
    val: float | None = None
    test: float | None = None

    def __post_init__(self) -> None:
        scores = [score for score in (self.val, self.test) if score is not None]
        if self.name not in TRIAL_STEPS or self.budget < 1 or not all(0 <= score <= 1 for score in scores):
            raise ValueError(f"candidate {self.name!r} has an unknown name, or a figure out of range")

    @property
    def trial_settings(self) -> Settings:
        return replace(self.settings, runs=1, epochs=min(self.settings.epochs, self.budget))


@dataclass(frozen=True)
class Choice:
    """The candidates, and the name of the one whose settings the run has. It `is_made` after the trials."""

    candidates: list[Candidate]
    chosen: str
    is_made: bool
    num_validation: int | None

    def leader(self) -> Candidate | None:
        """The best on validation, and of equals the first. None if no trial has given a score.

        Two must lead by more than a standard error: the model without the graph, which has nothing to
        explain, and the directed one, which overfits more easily where the direction means nothing.
        """

        def merit(candidate: Candidate) -> float:
            val = candidate.val or 0.0
            error = math.sqrt(val * (1 - val) / (self.num_validation or math.inf))
            return val - error * (candidate.name in (WITHOUT_GRAPH, DIRECTED))

        return max((each for each in self.candidates if each.val is not None), key=merit, default=None)

    def resumed_with(self, changes: Mapping[str, Any]) -> "Choice":
        changed = [replace(each, settings=replace(each.settings, **changes)) for each in self.candidates]
        return replace(self, candidates=changed)

    def to_json(self) -> dict[str, Any]:
        candidates = [{**asdict(each), "settings": each.settings.as_dict()} for each in self.candidates]
        return {**vars(self), "candidates": candidates}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Choice":
        found = [
            Candidate(**{**each, "settings": Settings(**each["settings"])}) for each in values["candidates"]
        ]
        return cls(**{**values, "candidates": found})


def first_settings(options: Mapping[str, Any]) -> Settings:
    """Those of the first candidate, the paper's model. This checks the options for all candidates."""
    return make_settings({**_depth_of_sample(options), **options, "model": "fagcn"})


def plan_choice(
    dataset: Dataset, options: Mapping[str, Any], device: torch.device, num_training: int, num_validation: int
) -> Choice:
    """The candidates that suit the data, the launch and the memory. The user's options hold for them all."""
    first = first_settings(options)
    rivals: dict[str, dict[str, Any]] = {}
    if dataset.x is not None and num_training < _FEW_LABELS * dataset.num_nodes:
        # Scaling by rows suits only counts, such as those of words.
        scaling = "rows" if is_mostly_zero(dataset.x[:1000]) else first.scaling
        rivals["deep-fagcn"] = {"model": "fagcn", **preset_settings("fagcn", "cora"), "scaling": scaling}
    rivals["residual"] = {"model": "residual"}
    if can_sort_edges(dataset) and has_direction(dataset):
        rivals[DIRECTED] = {"model": "residual", "directed": True}
    if dataset.x is not None:
        rivals[WITHOUT_GRAPH] = {"model": "mlp"}
    found = {"fagcn": first}
    # During the trials, the data as it was read stays in memory beside each candidate's copy. If there is
    # little room for that, FAGCN is the only candidate, and trains without a trial.
    for name, own in rivals.items() if has_room(dataset, first, device) else ():
        settings = make_settings({**own, **_depth_of_sample(options), **options, "model": own["model"]})
        can_run = ranks.world_size() == 1 or settings.kind.is_divisible
        if can_run and has_room(dataset, settings, device):
            found[name] = settings
    steps = math.ceil(num_training / first.batch_size) if first.batch_size else 1
    candidates = [
        Candidate(name, settings, max(math.ceil(TRIAL_STEPS[name] / max(steps, 1)), _LEAST_EPOCHS))
        for name, settings in found.items()
    ]
    return Choice(candidates, "fagcn", len(candidates) == 1, num_validation)


def _depth_of_sample(options: Mapping[str, Any]) -> dict[str, int]:
    """A sample grows manyfold with each layer, so in mini-batches all candidates have the same depth."""
    if options.get("batch_size") is None:
        return {}
    fanout = options.get("fanout")
    return {"layers": len(fanout) if isinstance(fanout, list | tuple) and fanout else Settings.layers}
