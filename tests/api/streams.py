"""Reads the streams of Responses and Messages, and holds each event to its SDK's type."""

import functools
import json

from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

_adapter = functools.cache(TypeAdapter)


def named_events(text):
    *events, rest = text.split("\n\n")
    assert rest == ""
    for event in events:
        name, data = event.split("\n")
        value = json.loads(data.removeprefix("data: "))
        assert name == f"event: {value['type']}"
        yield value


def response_events(text):
    events = [_adapter(ResponseStreamEvent).validate_python(each, strict=True) for each in named_events(text)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def message_events(text):
    return [_adapter(RawMessageStreamEvent).validate_python(each, strict=True) for each in named_events(text)]


def kinds(events):
    """Their types, with a run of deltas as one."""
    types = [event.type.removeprefix("response.") for event in events]
    return [each for at, each in enumerate(types) if not (at and each == types[at - 1] and "delta" in each)]
