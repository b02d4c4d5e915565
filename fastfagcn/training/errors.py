"""The failures that the command line reports in one line."""


class SettingsError(ValueError):
    """A setting is out of range, or does not suit the model, the data or the machine."""


class RunFolderError(ValueError):
    """A run folder is missing, damaged, in use, or would be overwritten."""


class DivergedError(FloatingPointError):
    """The loss is no longer a finite number."""
