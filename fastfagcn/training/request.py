"""Turns what the user asked for into data and a manifest, either new or those of the run to resume."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastfagcn.data import Dataset
from fastfagcn.data.loading import name_of_file
from fastfagcn.data.options import TableOptions
from fastfagcn.training import ranks
from fastfagcn.training.candidates import first_settings, plan_choice
from fastfagcn.training.custom import CustomModel, missing_module
from fastfagcn.training.errors import RunFolderError, SettingsError
from fastfagcn.training.false_features import refuse_false_features
from fastfagcn.training.features import fit_scaling
from fastfagcn.training.known_nodes import fingerprint
from fastfagcn.training.manifest import Manifest, Source, data_checksum, ids_checksum
from fastfagcn.training.memory import check_fits
from fastfagcn.training.models import AUTO, MODELS
from fastfagcn.training.new_data import Encoding
from fastfagcn.training.run_folder import RunFolder
from fastfagcn.training.settings import Settings, make_settings, named_model, preset_settings
from fastfagcn.training.task import choose_metric, open_data, split_of_run

# A resumed run may differ in these settings, since they have no effect on the epochs that are done.
MAY_GROW = ("epochs", "runs")
MAY_CHANGE = ("capture", "recompute")


@dataclass
class Request:
    """The arguments of `train` that say what to learn."""

    data: Any
    tables: TableOptions
    preset: str | None
    options: dict[str, Any]
    resume: bool
    custom: CustomModel | None
    device: torch.device
    _seen: Manifest | None = None

    def open(self, folder: RunFolder | None, dataset: Dataset | None = None) -> tuple[Dataset, Manifest]:
        """Check the folder and the settings before the data, which may be slow to read."""
        self._seen = self._saved_in(folder)
        return self._continue(folder, self._seen, dataset) if folder and self._seen else self._begin(dataset)

    def open_latest(self, parent: Path) -> tuple[RunFolder | None, Dataset, Manifest]:
        """Like `open`, with the last folder in `parent` for this data and model, if there is one."""
        self._new_settings()  # A bad setting is refused before any data is read.
        dataset = None
        # A file is not read yet, since the run to resume says how to read it.
        if (name := name_of_file(self.data)) is None:
            dataset = open_data(self.data, self.tables)
            name = dataset.name
        folder = ranks.from_main(RunFolder.latest, parent, folder_name(name, self.model_name()))
        if folder is None and self.model_name() == AUTO and "model" not in self.options:
            # Earlier releases trained FAGCN by default, and the same command must still resume their runs.
            folder = ranks.from_main(RunFolder.latest, parent, folder_name(name, "fagcn"))
        return folder, *self.open(folder, dataset)

    def reopen(
        self, folder: RunFolder | None, dataset: Dataset, manifest: Manifest
    ) -> tuple[Dataset, Manifest]:
        """Check the folder again. What `open` returned holds if the same run is there, or still none."""
        return (dataset, manifest) if self._saved_in(folder) == self._seen else self.open(folder, dataset)

    def model_name(self) -> str:
        return named_model(self.options, self.preset) or AUTO

    def _saved_in(self, folder: RunFolder | None) -> Manifest | None:
        return None if folder is None else ranks.from_main(folder.find_run, self.resume)

    def _new_settings(self) -> Settings:
        is_auto = self.model_name() == AUTO
        settings = first_settings(self.options) if is_auto else make_settings(self.options, self.preset)
        if self.custom is None and not settings.kind.is_built_in:
            raise SettingsError(f"model {settings.model!r} stands for a module of your own: pass the module")
        check_ranks(settings)
        return settings

    def _begin(self, dataset: Dataset | None) -> tuple[Dataset, Manifest]:
        settings = self._new_settings()
        dataset = dataset or open_data(self.data, self.tables)
        refuse_false_features(dataset, self.tables)
        metric, choice = choose_metric(dataset, settings), None
        check_fits(dataset, settings, self.device)
        if self.model_name() == AUTO:
            num_training = len(split_of_run(dataset, settings, 0).train)
            choice = ranks.from_main(plan_choice, dataset, self.options, num_training, self.device)
        return dataset, Manifest(
            settings=settings,
            metric=metric,
            name=dataset.name,
            source=Source.of(self.data, self.tables),
            checksum=ranks.from_main(data_checksum, dataset),
            ids_checksum=ids_checksum(dataset),
            num_nodes=dataset.num_nodes,
            num_features=dataset.num_features,
            class_names=dataset.class_names,
            feature_names=dataset.feature_names,
            scaling=ranks.from_main(fit_scaling, dataset.x, settings.scaling),
            encoding=Encoding.of(dataset),
            choice=choice,
            fingerprint=ranks.from_main(fingerprint, dataset),
        )

    def _continue(
        self, folder: RunFolder, manifest: Manifest, dataset: Dataset | None
    ) -> tuple[Dataset, Manifest]:
        options, choice = dict(self.options), manifest.choice
        # "auto" repeats a choice that was made, and gives way to a preset or an option of one model.
        if options.get("model") == AUTO and (choice is not None or self.model_name() != AUTO):
            del options["model"]
        settings = _resumed_settings(folder, manifest.settings, options, self.preset)
        if choice is not None:
            shared = [name for name in (*MAY_GROW, "capture") if name in options]
            choice = choice.resumed_with({name: getattr(settings, name) for name in shared})
            for candidate in () if choice.is_made else choice.candidates:
                check_ranks(candidate.settings)
        if self.custom is None and not settings.kind.is_built_in:
            raise missing_module(folder.path)
        check_ranks(settings)
        if self.data is None and not self.tables.given():
            found = dataset or open_training_data(folder, manifest)
        else:
            tables = manifest.source.options_for(self.data, self.tables)
            found = dataset if dataset and tables == self.tables else open_data(self.data, tables)
            manifest = replace(manifest, source=Source.of(self.data, tables))
        if ranks.from_main(data_checksum, found) != manifest.checksum:
            raise RunFolderError(f"{found.name} is not the data that {folder.path} was trained on")
        check_fits(found, settings, self.device)
        if manifest.fingerprint is None:
            manifest = replace(manifest, fingerprint=ranks.from_main(fingerprint, found))
        return found, replace(manifest, settings=settings, choice=choice)


def folder_name(data_name: str, model: str) -> str:
    return f"{data_name}-{model}"


def check_ranks(settings: Settings) -> None:
    if ranks.world_size() > 1 and not settings.kind.is_divisible:
        able = ", ".join(name for name, kind in MODELS.items() if kind.is_divisible)
        raise SettingsError(
            f"the {settings.model} model cannot run under torchrun; use one process, or one of: {able}"
        )


def open_training_data(folder: RunFolder, manifest: Manifest) -> Dataset:
    """Read the data from where training found it."""
    source = manifest.source
    if source.kind == "memory":
        raise RunFolderError(f"{folder.path} was trained on data that is in no file: pass the data again")
    return open_data(source.data, source.tables)


def _resumed_settings(
    folder: RunFolder, saved: Settings, options: dict[str, Any], preset: str | None
) -> Settings:
    """The saved settings, provided that the options repeat them or only ask for more."""
    asked = {**preset_settings(saved.model, preset), **options}
    if (model := asked.get("model", saved.model)) != saved.model:
        raise RunFolderError(
            f"{folder.path} was trained with model {saved.model}, and cannot resume with {model}"
        )
    settings = make_settings({**saved.as_dict(), **asked})
    for name in asked:
        old, new = getattr(saved, name), getattr(settings, name)
        if not (new == old or name in MAY_CHANGE or (name in MAY_GROW and new > old)):
            raise RunFolderError(f"{folder.path} was trained with {name} {old}, and cannot resume with {new}")
    return settings
