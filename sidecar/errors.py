"""One error type per cause. Each message is a single line that a user can act on."""


class SidecarError(Exception):
    """A failure whose cause is known. Commands print it without a traceback, and exit with status 2."""


class ModelError(SidecarError):
    """The model cannot be loaded or run."""


class DataError(SidecarError):
    """The data cannot be read, or does not fit the model."""


class BaselineError(SidecarError):
    """The baseline is missing or damaged, has a newer format, or belongs to another architecture."""


class PolicyError(SidecarError):
    """The policy file cannot be understood."""


class OptionError(SidecarError, ValueError):
    """An option has a value that cannot be used."""


class OutputError(SidecarError):
    """A file cannot be written."""


class ListenError(SidecarError):
    """A port cannot be opened."""
