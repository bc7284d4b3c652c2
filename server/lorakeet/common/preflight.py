"""What the operator asks a pod before it changes anything. A pod that answers has the feature "preflight".

    POST /admin/fit     FitRequest -> Fit         would this adapter fit another base model?
    POST /admin/probe   Candidate -> SourceProbe  does the source still list what its pin was fetched from?

Both need the admin token, and answer 200 either way.
"""

from pydantic import BaseModel, Field

from lorakeet.common.catalog import Admission, Candidate, Credentials, Refusal

FEATURE = "preflight"


class FitRequest(BaseModel):
    adapter: Candidate
    base_key: str
    """Changes whenever the base's source must be read anew."""
    base_source: str
    base_credentials: Credentials = Field(default={}, repr=False)


class Fit(Admission):
    """Only the names and shapes of the adapter's tensors are checked, and nothing is loaded."""

    base_error: str | None = None
    """Set in place of the other two if the base's config cannot be read, or is of no supported model."""


class SourceProbe(BaseModel):
    refusal: Refusal | None = None
    changed: bool = False
    fingerprint: str = ""
    settle_seconds: float = 0
    """How long the fingerprint must stay the same before the change is taken."""
