"""From text to tokens and back: tokenizers, chat templates, stop strings, grammars and tool calls."""
