"""Turns what the user asked for into data and a manifest, either new or those of the run to resume."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastfagcn.data import Dataset
from fastfagcn.data.drift import Profile
from fastfagcn.data.encoder import Encoder
from fastfagcn.data.leaks import refuse_leaks
from fastfagcn.data.loading import name_of_file
from fastfagcn.data.options import TableOptions
from fastfagcn.training import ranks
from fastfagcn.training.candidates import first_settings, plan_choice
from fastfagcn.training.edges import choose_weighting, with_weighting
from fastfagcn.training.errors import RunFolderError, SettingsError, missing_module
from fastfagcn.training.memory import refuse_if_too_large
from fastfagcn.training.models import AUTO
from fastfagcn.training.runs.manifest import Manifest
from fastfagcn.training.runs.source import Source, data_checksum, ids_checksum, open_data
from fastfagcn.training.runs.writer import FolderWriter, latest_folder, new_folder
from fastfagcn.training.scaling import fit_scaling
from fastfagcn.training.settings import Settings, make_settings, named_model, preset_settings
from fastfagcn.training.splits import checked_splits, choose_metric, split_of_run

# A resumed run may differ in these settings, since they have no effect on the epochs that are done.
MAY_GROW = ("epochs", "runs")
MAY_CHANGE = ("capture", "recompute")


@dataclass(frozen=True)
class Request:
    """The arguments of `train` that say what to learn."""

    data: Any
    tables: TableOptions
    preset: str | None
    options: dict[str, Any]
    has_user_model: bool
    device: torch.device

    def open(
        self, out: str | Path | None, out_under: str | Path | None, resume: bool, stack: ExitStack
    ) -> tuple[FolderWriter, Dataset, Manifest]:
        """The folder, locked until `stack` closes. It and the settings are checked before data is read."""
        if out is None and out_under is not None and resume:
            out = self._latest_folder(Path(out_under))
        folder = FolderWriter(out)
        dataset, manifest = self._read(folder.path, saved := folder.find_run(resume))
        if out is None and out_under is not None:
            folder = FolderWriter(
                ranks.from_main(new_folder, Path(out_under), f"{dataset.name}-{self._model}")
            )
        folder.lock(stack)
        # Another training may have come and gone while the data was read.
        if (saved_now := folder.find_run(resume)) != saved:
            dataset, manifest = self._read(folder.path, saved_now)
        return folder, dataset, manifest

    @property
    def _model(self) -> str:
        return named_model(self.options, self.preset) or AUTO

    def _latest_folder(self, parent: Path) -> Path | None:
        self._new_settings()  # A bad setting is refused before any data is read.
        # A file is not read yet, since the run to resume says how to read it.
        name = name_of_file(self.data) or open_data(self.data, self.tables).name
        # Version 0.1 named its default folders after FAGCN, so a command without a model looks for those too.
        models = [self._model] + ["fagcn"] * (self._model == AUTO and "model" not in self.options)
        found = (ranks.from_main(latest_folder, parent, f"{name}-{model}") for model in models)
        return next(filter(None, found), None)

    def _read(self, folder: Path, saved: Manifest | None) -> tuple[Dataset, Manifest]:
        return self._begin() if saved is None else self._continue(folder, saved)

    def _new_settings(self) -> Settings:
        is_auto = self._model == AUTO
        settings = first_settings(self.options) if is_auto else make_settings(self.options, self.preset)
        if not self.has_user_model and not settings.kind.is_built_in:
            raise SettingsError(f"model {settings.model!r} stands for a module of your own: pass the module")
        ranks.check_model_suits(settings)
        return settings

    def _begin(self) -> tuple[Dataset, Manifest]:
        settings, device, choice = self._new_settings(), self.device, None
        as_read = open_data(self.data, self.tables)
        refuse_leaks(as_read, self.tables)
        metric = choose_metric(as_read, settings)
        refuse_if_too_large(as_read, settings, device)
        weighting = ranks.from_main(choose_weighting, as_read, self.tables, settings, device)
        dataset = with_weighting(as_read, weighting)
        if self._model == AUTO:
            sizes = map(len, split_of_run(dataset, settings, 0)[:2])
            choice = ranks.from_main(plan_choice, dataset, self.options, device, *sizes)
        return dataset, Manifest(
            settings=settings,
            metric=metric,
            name=dataset.name,
            source=Source.of(self.data, self.tables),
            checksum=ranks.from_main(data_checksum, as_read),
            ids_checksum=ids_checksum(dataset.ids, dataset.num_nodes),
            num_nodes=dataset.num_nodes,
            class_names=dataset.class_names,
            encoder=Encoder.of(dataset),
            scaling=ranks.from_main(fit_scaling, dataset.x, settings.scaling),
            weighting=weighting,
            profile=ranks.from_main(Profile.of, dataset),
            choice=choice,
        )

    def _continue(self, folder: Path, saved: Manifest) -> tuple[Dataset, Manifest]:
        options, choice = dict(self.options), saved.choice
        # "auto" stands for the model that it chose, and gives way to a preset or an option of one model.
        if options.get("model") == AUTO and (choice is not None or self._model != AUTO):
            del options["model"]
        settings = _resumed_settings(folder, saved.settings, options, self.preset)
        if not self.has_user_model and not settings.kind.is_built_in:
            raise missing_module(folder)
        ranks.check_model_suits(settings)
        if choice is not None:
            shared = [name for name in (*MAY_GROW, "capture") if name in options]
            choice = choice.resumed_with({name: getattr(settings, name) for name in shared})
            for candidate in () if choice.is_made else choice.candidates:
                ranks.check_model_suits(candidate.settings)
        data, tables = saved.source.arguments_for(folder, self.data, self.tables)
        dataset = open_data(data, tables, encoder=saved.encoder, skip=("questions",))
        if ranks.from_main(data_checksum, dataset) != saved.checksum:
            raise RunFolderError(f"{dataset.name} is not the data that {folder} was trained on")
        checked_splits(dataset, settings, first_run=saved.settings.runs)
        dataset = with_weighting(dataset, saved.weighting)
        refuse_if_too_large(dataset, settings, self.device)
        return dataset, replace(
            saved,
            settings=settings,
            source=Source.of(data, tables),
            ids_checksum=ids_checksum(dataset.ids, dataset.num_nodes),
            profile=ranks.from_main(Profile.of, dataset),
            choice=choice,
        )


def _resumed_settings(folder: Path, saved: Settings, options: dict[str, Any], preset: str | None) -> Settings:
    """The saved settings, provided that the options repeat them or only ask for more."""
    asked = {**preset_settings(saved.model, preset), **options}
    if (model := asked.get("model", saved.model)) != saved.model:
        raise RunFolderError(f"{folder} was trained with model {saved.model}, and cannot resume with {model}")
    settings = make_settings({**saved.as_dict(), **asked})
    for name in asked:
        old, new = getattr(saved, name), getattr(settings, name)
        if not (new == old or name in MAY_CHANGE or (name in MAY_GROW and new > old)):
            raise RunFolderError(f"{folder} was trained with {name} {old}, and cannot resume with {new}")
    return settings
