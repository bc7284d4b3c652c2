"""The ways in which models write their thinking and their tool calls.

A format can read its text as it streams, and write the grammar that holds a model to it. To add one,
subclass `CallFormat` or `ReasoningFormat`, and list it in `registry.py` and `names.py`.
"""
