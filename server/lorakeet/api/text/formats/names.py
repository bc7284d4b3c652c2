"""vLLM's parser names, each with the key of its format in `registry.py`. Importing this loads nothing."""

TOOL_PARSERS = {
    "gemma4": "gemma4",
    "granite": "granite",
    "granite4": "hermes",
    "hermes": "hermes",
    "llama3_json": "llama3_json",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "mistral": "mistral",
    "olmo3": "olmo3",
    "openai": "harmony",
    "phi4_mini_json": "phi4_mini_json",
    "pythonic": "pythonic",
    "qwen3_coder": "qwen3_xml",
    "qwen3_xml": "qwen3_xml",
}
REASONING_PARSERS = {
    "deepseek_r1": "think",
    "deepseek_v3": "think",
    "gemma4": "gemma4",
    "granite": "granite",
    "mistral": "mistral",
    "nemotron_v3": "think",
    "olmo3": "think",
    "openai_gptoss": "harmony",
    "qwen3": "think",
}
