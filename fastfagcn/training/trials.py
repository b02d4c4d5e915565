"""Makes the choice of `--model auto`: a short training of each candidate, scored on validation nodes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastfagcn.data import Dataset
from fastfagcn.training import ranks
from fastfagcn.training.candidates import WITHOUT_GRAPH, Candidate, best_of
from fastfagcn.training.engines import open_engine
from fastfagcn.training.errors import DivergedError
from fastfagcn.training.features import FeatureScaling, fit_scaling
from fastfagcn.training.manifest import Manifest
from fastfagcn.training.memory import advising_on_memory, check_fits, has_room, memory_advice
from fastfagcn.training.minibatch import MiniBatchEngine
from fastfagcn.training.models import build_model
from fastfagcn.training.results import Progress
from fastfagcn.training.run_folder import RunFolder
from fastfagcn.training.task import split_of_run
from fastfagcn.training.trainer import Trainer


class Chosen(NamedTuple):
    """The manifest with the winner's settings, and the state from which its first run goes on."""

    manifest: Manifest
    state: dict[str, Tensor]


@dataclass
class Trials:
    """A trial is the beginning of its candidate's first run, with checkpoints in a folder of its own.

    Under torchrun every rank gets the same scores, and so makes the same choice.
    """

    dataset: Dataset
    manifest: Manifest
    device: torch.device
    folder: RunFolder | None
    progress: Progress

    def __post_init__(self) -> None:
        self._split = split_of_run(self.dataset, self.manifest.settings, 0)
        self._scalings = {self.manifest.settings.scaling: self.manifest.scaling}

    def choose(self) -> Chosen:
        choice = self.manifest.choice
        assert choice is not None
        tried: list[Candidate] = []
        errors: list[Exception] = []
        for candidate in choice.candidates:
            # Where FAGCN lacks memory, the user needs its advice, and not a model without the graph. And a
            # rank that fails alone cannot tell the others, which would wait for it.
            may_lack_memory = bool(tried) and ranks.world_size() == 1
            failures = (DivergedError, MemoryError) if may_lack_memory else (DivergedError,)
            try:
                candidate, state = self._try(candidate, is_first=not tried)
            except failures as error:
                candidate = replace(candidate, val=None, test=None)
                errors.append(type(error)(*error.args))  # Its traceback would keep the trial's memory.
                self.progress.note(f"  {candidate.name}: left out, as {str(error).split(';')[0]}")
            tried.append(candidate)
            if best_of(tried, len(self._split.val)) is candidate:
                best_state = state
        if (winner := best_of(tried, len(self._split.val))) is None:
            raise errors[0]
        self.progress.note(f"chose {winner.name}")
        if self.folder is not None and winner.name != choice.chosen:
            ranks.from_main(self.folder.remove_runs, self.manifest.settings.runs)
        made = replace(choice, candidates=tried, chosen=winner.name, is_made=True)
        scaling = self._scaling(winner.settings.scaling)
        return Chosen(
            replace(self.manifest, settings=winner.settings, scaling=scaling, choice=made), best_state
        )

    def _try(self, candidate: Candidate, is_first: bool) -> tuple[Candidate, dict[str, Tensor]]:
        dataset, device, settings = self.dataset, self.device, candidate.trial_settings
        manifest = replace(self.manifest, settings=settings, scaling=self._scaling(settings.scaling))
        with (
            advising_on_memory(device, memory_advice(settings)),
            open_engine(dataset, settings, manifest.scaling, device) as engine,
        ):
            if isinstance(engine, MiniBatchEngine):
                batch = engine.typical_batch(self._split)
                check_fits(dataset, settings, device, batch)
                if not is_first and not ranks.from_main(has_room, dataset, settings, device, batch):
                    self.progress.note(f"  {candidate.name}: left out, as its batches may not fit the memory")
                    return replace(candidate, val=None, test=None), {}
                del batch
            folder = self.folder and self.folder.trial(candidate.name)
            new_model = partial(build_model, settings, *manifest.sizes)
            trainer = Trainer(dataset, manifest, engine, device, folder, self.progress, new_model)
            trial = trainer.try_out(f"trial of {candidate.name}", is_tested=candidate.name == WITHOUT_GRAPH)
        self.progress.note(f"  {candidate.name}: val {trial.val:.2%}")
        return replace(candidate, val=trial.val, test=trial.test), trial.state

    def _scaling(self, kind: str) -> FeatureScaling:
        if kind not in self._scalings:
            self._scalings[kind] = ranks.from_main(fit_scaling, self.dataset.x, kind)
        return self._scalings[kind]
