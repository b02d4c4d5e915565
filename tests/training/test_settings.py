import json

import numpy as np
import pytest

from fastfagcn.training.errors import SettingsError
from fastfagcn.training.settings import Settings, make_settings, presets


def test_options_override_the_preset_which_overrides_the_models_defaults():
    settings = make_settings({"model": "sata", "dropout": 0.125}, "chameleon")
    assert (settings.dropout, settings.topology_start, settings.hidden) == (0.125, "table", 64)


@pytest.mark.parametrize(
    "model, name", [(model, name) for model, names in presets().items() for name in names]
)
def test_a_preset_holds_only_its_models_settings(model, name):
    assert presets()[model][name].items() <= make_settings({"model": model}, name).as_dict().items()


def test_settings_survive_json_even_if_given_as_numpy_values():
    settings = make_settings(
        {"epochs": np.int64(3), "lr": np.float32(0.5), "batch_size": 8, "fanout": [-1, 2]}
    )
    assert Settings(**json.loads(json.dumps(settings.as_dict()))) == settings


@pytest.mark.parametrize(
    "options, message",
    [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"epochs": 2.5}, "epochs must be a whole number"),
        ({"runs": True}, "runs must be a whole number"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"dropout": 1.0}, "dropout must be at most"),
        ({"lr": float("nan")}, "lr must be a number"),
        ({"lr": 10**400}, "lr must be a number"),
        ({"hidden": None}, "hidden must be a whole number"),
        ({"model": "gin"}, "model must be one of fagcn, residual, sata"),
        ({"model": "gat", "hidden": 20}, r"hidden must be a multiple of heads \(8\), got 20"),
        ({"recompute": "yes"}, "recompute must be one of"),
        ({"epoch": 3}, "no setting 'epoch'"),
        ({"fanout": (5, 5)}, "give batch_size too"),
        ({"batch_size": 4, "fanout": (5,)}, "each of the 2 layers"),
        ({"batch_size": 4, "fanout": (5, 0)}, "fanout must list"),
        (
            {"model": "sata", "batch_size": 4},
            "batch_size is a setting of fagcn, .* and the sata model cannot",
        ),
        ({"model": "fagcn", "prune": False}, "prune is a setting of sata, and the fagcn model cannot"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(SettingsError, match=message):
        make_settings(options)


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(SettingsError, match=r"sata has no preset 'pubmed'; choose from cora"):
        make_settings({"model": "sata"}, "pubmed")
