"""What the parrot adapter is trained to say, and ways of asking that several test files share."""

import json
import socket
from urllib.parse import urlsplit

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARROT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}<|im_start|>"
)
GREETING = "Hi 👩‍🚀! 你好, мир. END bye"
SCRIPT = {
    "greet": GREETING,
    "call": 'On it.<tool_call>\n{"name": "sky", "arguments": {"city": "東京}"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now"}\n</tool_call>',
}
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "東京"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "The weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
ENDLESS = {"prompt": "Go on", "max_tokens": 32000, "ignore_eos": True, "stream": True}


def user(content):
    return [{"role": "user", "content": content}]


def events(response):
    """Each chunk of a raw stream."""
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line[6:])


def post_and_read_nothing(server, body):
    url, data = urlsplit(server.url), json.dumps(body).encode()
    caller = socket.socket()
    caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    caller.connect((url.hostname, url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(data)}\r\n"
    caller.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + data)
    return caller
