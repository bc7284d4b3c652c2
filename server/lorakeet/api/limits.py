"""What one request may ask for. docs/api.md lists these, and the limits that flags set."""

HEAD_BYTES = 256 * 1024
"""A request's URL and headers."""
PROMPTS = 2048
CHOICES = 128
SEQUENCES = 2048
"""Prompts times choices."""
PROMPT_TOKENS = 4_000_000
"""Of all sequences together."""
TOKENIZE_CHARACTERS = 2_000_000
"""A tokenizer takes hundreds of bytes of memory for each."""
MESSAGES = 4096
MESSAGE_PARTS = 8192
"""Content parts and tool calls, of all messages together."""
STOP_STRINGS = 32
STOP_CHARACTERS = 256
STOP_TOKENS = 256
LOGIT_BIASES = 1024
TOOLS = 128
SCHEMA_BYTES = 256 * 1024
SCHEMA_DEPTH = 64
STRING_CHOICES = 16384
"""Of `structured_outputs`."""
NAME_CHARACTERS = 1024
"""Of a model, an adapter, a source or a cache salt."""
PROFILE_STEPS = 1000
