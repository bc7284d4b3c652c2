"""What can be wrong with a served name, and how a failed load is told to the operator."""

from lorakeet.common.catalog import Refusal
from lorakeet.common.errors import AdapterError, LorakeetError
from lorakeet.common.sources import InvalidSourceError
from lorakeet.storage.errors import RevisionLostError, SourceDeniedError, SourceNotFoundError


class UnknownAdapterError(LorakeetError):
    """No adapter has the name."""


def unknown_adapter(name: str) -> UnknownAdapterError:
    return UnknownAdapterError(f"there is no adapter named {name[:256]!r}. GET /v1/models lists them")


class NameTakenError(LorakeetError):
    """The name cannot be given to, or taken from, an adapter at run time."""


def refusal(error: LorakeetError) -> Refusal:
    message = str(error)
    match error:
        case AdapterError():
            return Refusal(reason="InvalidAdapter", message=message)
        case SourceNotFoundError() | InvalidSourceError():
            return Refusal(reason="SourceNotFound", message=message)
        case SourceDeniedError():
            return Refusal(reason="SourceDenied", message=message)
        case RevisionLostError():
            return Refusal(reason="RevisionLost", message=message)
    return Refusal(reason="SourceUnavailable", message=message)
