"""The two errors that emzoo raises for bad input. Importing them does not import torch."""


class DataError(ValueError):
    """The data cannot be used as given. The message names the cause and a remedy."""


class ModelError(ValueError):
    """The model or an option cannot be used as given. The message names the cause and a remedy."""


class FitWarning(UserWarning):
    """A finding about a fit: it is returned, but should be read before it is trusted."""
