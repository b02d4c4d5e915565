"""The failures that the command line reports in one line."""


class SettingsError(ValueError):
    """A setting is out of range, or does not suit the model, the data or the machine."""


class RunFolderError(ValueError):
    """A run folder is missing, damaged, in use, or would be overwritten."""


class DivergedError(FloatingPointError):
    """The loss is no longer a finite number."""


def missing_module(folder: object) -> RunFolderError:
    return RunFolderError(
        f"{folder} was trained with a module of your own, and holds its weights but no code: "
        "pass the module again as model=, from Python"
    )
