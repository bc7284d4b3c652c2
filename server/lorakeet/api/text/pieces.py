"""The typed pieces into which a model's output is parsed. They know no protocol."""

from msgspec import Struct


class Text(Struct, gc=False):
    text: str


class Reasoning(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    index: int
    """Counts the choice's calls, from 0."""
    name: str


class Arguments(Struct, gc=False):
    """More of the latest call's arguments, which together are a JSON object. Nothing interrupts them."""

    index: int
    text: str


Piece = Text | Reasoning | CallStart | Arguments
