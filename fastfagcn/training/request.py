"""Turns what the user asked for into data and a manifest, either new or those of the run to resume."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fastfagcn.data import Dataset
from fastfagcn.data.loading import name_of_file
from fastfagcn.data.options import TableOptions
from fastfagcn.training import ranks
from fastfagcn.training.custom import CustomModel, missing_module
from fastfagcn.training.errors import RunFolderError, SettingsError
from fastfagcn.training.features import fit_scaling
from fastfagcn.training.manifest import Manifest, Source, data_checksum, ids_checksum
from fastfagcn.training.memory import check_fits
from fastfagcn.training.models import MODELS
from fastfagcn.training.new_data import Encoding
from fastfagcn.training.run_folder import RunFolder
from fastfagcn.training.settings import Settings, make_settings, preset_settings
from fastfagcn.training.task import choose_metric, features_of, open_data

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
        settings, dataset = self._new_settings(), None
        # A file is not read yet, since the run to resume says how to read it.
        if (name := name_of_file(self.data)) is None:
            dataset = open_data(self.data, self.tables)
            name = dataset.name
        folder = ranks.from_main(RunFolder.latest, parent, folder_name(name, settings))
        return folder, *self.open(folder, dataset)

    def reopen(
        self, folder: RunFolder | None, dataset: Dataset, manifest: Manifest
    ) -> tuple[Dataset, Manifest]:
        """Check the folder again. What `open` returned holds if the same run is there, or still none."""
        return (dataset, manifest) if self._saved_in(folder) == self._seen else self.open(folder, dataset)

    def _saved_in(self, folder: RunFolder | None) -> Manifest | None:
        return None if folder is None else ranks.from_main(folder.find_run, self.resume)

    def _new_settings(self) -> Settings:
        settings = make_settings(self.options, self.preset)
        if self.custom is None and not settings.kind.is_built_in:
            raise SettingsError(f"model {settings.model!r} stands for a module of your own: pass the module")
        check_ranks(settings)
        return settings

    def _begin(self, dataset: Dataset | None) -> tuple[Dataset, Manifest]:
        settings = self._new_settings()
        dataset = dataset or open_data(self.data, self.tables)
        x, metric = features_of(dataset), choose_metric(dataset, settings)
        check_fits(dataset, settings, self.device)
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
            scaling=ranks.from_main(fit_scaling, x, settings.scaling),
            encoding=Encoding.of(dataset),
        )

    def _continue(
        self, folder: RunFolder, manifest: Manifest, dataset: Dataset | None
    ) -> tuple[Dataset, Manifest]:
        settings = _resumed_settings(folder, manifest.settings, self.options, self.preset)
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
        return found, replace(manifest, settings=settings)


def folder_name(data_name: str, settings: Settings) -> str:
    return f"{data_name}-{settings.model}"


def check_ranks(settings: Settings) -> None:
    if ranks.world_size() > 1 and not settings.kind.is_layered:
        able = ", ".join(name for name, kind in MODELS.items() if kind.is_layered)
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
    same_model = asked.get("model", saved.model) == saved.model
    settings = make_settings({**saved.as_dict(), **asked} if same_model else options)
    for name in asked if same_model else ["model"]:
        old, new = getattr(saved, name), getattr(settings, name)
        if not (new == old or name in MAY_CHANGE or (name in MAY_GROW and new > old)):
            raise RunFolderError(f"{folder.path} was trained with {name} {old}, and cannot resume with {new}")
    return settings
