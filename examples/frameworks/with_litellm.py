"""LiteLLM, over /v1/chat/completions. It has no loop of its own."""

import json

import litellm
from task import MODEL, QUESTION, check, get_weather

parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": parameters}
messages = [{"role": "user", "content": QUESTION}]
for _ in range(5):
    response = litellm.completion(
        f"openai/{MODEL}", messages, tools=[{"type": "function", "function": function}]
    )
    messages.append(message := response.choices[0].message)
    if not message.tool_calls:
        break
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
check(message.content)
