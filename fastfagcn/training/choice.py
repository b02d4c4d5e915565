"""Makes the choice of `--model auto`: a short training of each candidate, scored on validation nodes."""

from dataclasses import replace

import torch

from fastfagcn.data import Dataset
from fastfagcn.training import ranks
from fastfagcn.training.candidates import WITHOUT_GRAPH
from fastfagcn.training.errors import DivergedError
from fastfagcn.training.fit import Fitted, fit
from fastfagcn.training.preparation import Task, open_training
from fastfagcn.training.results import Progress
from fastfagcn.training.results.report import make_report
from fastfagcn.training.runs.manifest import Manifest
from fastfagcn.training.runs.writer import FolderWriter


def choose(
    dataset: Dataset, manifest: Manifest, device: torch.device, folder: FolderWriter, progress: Progress
) -> tuple[Manifest, Fitted]:
    """The manifest with the winner's settings, and its trial, from which its first run goes on.

    A trial is the beginning of its candidate's first run, saved in a folder of its own. Under torchrun every
    rank gets the same scores, and so makes the same choice.
    """
    assert manifest.choice is not None
    candidates, choice = manifest.choice.candidates, replace(manifest.choice, candidates=[])
    progress.note(f"trying {len(candidates)} models on the validation nodes")
    folder.start(manifest, dataset)

    def try_out(trial: Manifest, name: str, is_optional: bool) -> tuple[Fitted, float | None]:
        own_folder = folder.trial(name)
        with open_training(dataset, trial, device, own_folder, progress, is_optional=is_optional) as training:
            task = Task(training, 0)
            fitted = fit(training, task, f"trial of {name}")
            return fitted, make_report(training, task, fitted.best).score if name == WITHOUT_GRAPH else None

    errors: list[Exception] = []
    for candidate in candidates:
        # Where FAGCN lacks memory, the user needs its advice, and not a model without the graph.
        is_optional = bool(choice.candidates)
        try:
            fitted, test = try_out(
                manifest.with_settings(candidate.trial_settings), candidate.name, is_optional
            )
            candidate = replace(candidate, val=fitted.best.val, test=test)
            progress.note(f"  {candidate.name}: val {candidate.val:.2%}")
        except (DivergedError, MemoryError) as error:
            # A rank whose allocation fails cannot tell the others, which would wait for it.
            is_alone = ranks.world_size() > 1 and error.__cause__ is not None
            if isinstance(error, MemoryError) and (is_alone or not is_optional):
                raise
            errors.append(type(error)(*error.args))  # Its traceback would keep the trial's memory.
            candidate = replace(candidate, val=None, test=None)
            progress.note(f"  {candidate.name}: left out, as {str(error).split(';')[0]}")
        choice = replace(choice, candidates=[*choice.candidates, candidate])
        if choice.leader() is candidate:
            best_trial = fitted
    if (winner := choice.leader()) is None:
        raise errors[0]
    manifest = manifest.with_settings(winner.settings)
    manifest = replace(manifest, choice=replace(choice, chosen=winner.name, is_made=True))
    folder.adopt(manifest, *best_trial)
    progress.note(f"chose {winner.name}")
    return manifest, best_trial
