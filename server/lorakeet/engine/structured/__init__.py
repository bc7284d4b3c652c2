"""Structured output: llguidance compiles grammars and computes token bitmasks, in worker processes.

Grammars come from callers and tokenizers from adapter authors, and llguidance can crash, loop or allocate
without bound on either. So it never runs in the engine's process:

    engine (manager.py)
      supervisor (supervisor.py)          places requests on workers, and enforces limits.py
        fork server (vocabulary.py)       one for each vocabulary: indexes it once, then forks workers
          worker (worker.py)              writes bitmasks into memory shared with the engine

Nothing starts before the first request with a grammar. Importing this package loads no torch.
"""
