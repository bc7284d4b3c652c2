"""Limits on grammar work. docs/api.md lists those that a caller can meet."""

MIB = 1 << 20

HOST_MEMORY_BYTES = 768 * MIB
"""All grammar processes and bitmasks together. The engine's memory budget sets this aside."""

CPU_SECONDS = 5.0
"""To compile one grammar, or to compute one bitmask."""
WAIT_SECONDS = 30.0
"""Wall-clock time for one bitmask, including any wait behind other costly grammars."""
WORKER_MEMORY_BYTES = 256 * MIB
"""One grammar, with all the sequences that follow it."""

SHARED_CPU_SECONDS = 0.05
"""A grammar that needs longer than this, to compile or for any bitmask, gets a dedicated worker."""
SHARED_WORKERS = 8
"""For each vocabulary, and at most one for every two cores."""
REQUESTS_PER_SHARED_WORKER = 4
"""Another shared worker starts when each has this many."""
DEDICATED_WORKERS = 32

VOCABULARY_CPU_SECONDS = 20.0
VOCABULARY_MEMORY_BYTES = 640 * MIB
"""The peak while one tokenizer is indexed."""
RESIDENT_VOCABULARY_BYTES = 320 * MIB
"""Above this, another tokenizer is indexed only after an idle one has been dropped."""

CACHED_GRAMMARS = 1024
CACHED_GRAMMAR_CHARACTERS = 16 * MIB
COMPILED_GRAMMARS_PER_WORKER = 128
