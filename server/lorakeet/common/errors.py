"""Errors that a user can fix. Each message names the thing, the cause and the remedy."""


class LorakeetError(Exception):
    """A failure whose message is written for the user, and is shown without a traceback."""


class ModelError(LorakeetError):
    """The base model cannot be served as configured."""


class AdapterError(LorakeetError):
    """The adapter's files cannot be served on this base model. Trying again will not help."""
