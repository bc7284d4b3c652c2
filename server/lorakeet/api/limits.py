"""Limits on requests. docs/api.md lists them, with those of grammars and those that flags set."""

HEAD_BYTES = 256 * 1024
"""A request's URL and headers."""
HEAD_SECONDS = 120
"""To send them, from when a connection opens or from their first byte."""
JSON_VALUES = 200_000
"""Keys and values in a body, apart from token ids."""
JSON_DIGITS = 1_000_000
"""Of all its numbers together, apart from token ids."""
PROMPTS = 2048
CHOICES = 128
SEQUENCES = 2048
"""Prompts times choices."""
PROMPT_TOKENS = 4_000_000
"""Of all a request's sequences together."""
TOKENIZE_CHARACTERS = 2_000_000
"""A tokenizer takes hundreds of bytes of memory for each."""
MESSAGES = 4096
MESSAGE_PARTS = 8192
"""Content parts and tool calls, of all messages together."""
STOP_STRINGS = 32
STOP_CHARACTERS = 256
STOP_TOKENS = 256
LOGIT_BIASES = 1024
BAD_WORDS = 256
BAD_WORD_TOKENS = 2048
"""Of all of them, each with and without a space before it."""
METADATA_ENTRIES = 256
IGNORED_NAMES = 16
"""That the response header lists."""
IGNORED_NAME_CHARACTERS = 64
TOOLS = 128
SCHEMA_BYTES = 256 * 1024
SCHEMA_TEXT_CHARACTERS = 4 * SCHEMA_BYTES
"""Of a schema that is sent as a string, with any indentation."""
SCHEMA_DEPTH = 64
STRING_CHOICES = 16384
"""Of `structured_outputs`."""
NAME_CHARACTERS = 1024
"""Of a model, an adapter, a source or a cache salt."""
PROFILE_STEPS = 1000

QUEUED_PROMPT_TOKENS = PROMPT_TOKENS
"""Of all running and waiting sequences together. The front end and the engine each hold a copy."""
HELD_BYTES = 192 << 20
"""The bodies and unsent answers of all requests together."""
ANSWER_BYTES = 64 << 20
"""The unsent part of one answer, counted at the rates below."""
TOKEN_BYTES = 64
LOGPROB_BYTES = 128
PROMPT_ID_BYTES = 8
"""For each token of a prompt that `return_token_ids` sends back."""

TEXT_CPU_SECONDS = 5.0
"""To apply the chat template and the tokenizer to one request."""
TEXT_MEMORY_BYTES = 512 << 20
TEXT_LOAD_CPU_SECONDS = 10.0
"""To read an adapter's tokenizer, and to probe its chat templates."""
TEXT_LOAD_MEMORY_BYTES = 1024 << 20
TOKEN_CHARACTERS = 1024
"""Of one token of an adapter's tokenizer."""
