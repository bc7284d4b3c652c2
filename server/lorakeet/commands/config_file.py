"""`--config FILE`: flags in a YAML mapping, as vLLM takes them."""

import json
from pathlib import Path

MAX_BYTES = 16 << 20


def read_flags(file: Path) -> dict[str, list[str] | str]:
    """By flag, its text as it would stand on a command line. Raises ValueError.

    Scalars keep their spelling, so the key 0123 and the name `no` stay text. A mapping becomes JSON.
    """
    import yaml

    def text_of(node: yaml.Node) -> str:
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        return json.dumps(loader.construct_object(node, deep=True), default=str)

    try:
        with file.open("rb") as stream:
            if len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        loader = yaml.SafeLoader(data)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ValueError("write one flag a line, as in `max-model-len: 8192`")
        flags: dict[str, list[str] | str] = {}
        for key, node in root.value:
            flag = "--" + text_of(key).lstrip("-").replace("_", "-")
            if flag in flags:
                raise ValueError(f"line {key.start_mark.line + 1} gives {flag} a second time")
            if isinstance(node, yaml.SequenceNode):
                flags[flag] = [text_of(item) for item in node.value]
            elif not node.tag.endswith(":null"):
                flags[flag] = text_of(node)
    except (OSError, yaml.YAMLError, RecursionError, TypeError) as error:
        raise ValueError(" ".join(str(error).split())) from None
    return flags
