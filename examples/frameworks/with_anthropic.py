"""The tool runner of Anthropic's package, over /v1/messages."""

from anthropic import Anthropic, beta_tool
from task import MODEL, QUESTION, check, get_weather

runner = Anthropic().beta.messages.tool_runner(
    model=MODEL,
    max_tokens=256,
    tools=[beta_tool(get_weather)],
    messages=[{"role": "user", "content": QUESTION}],
)
check("".join(block.text for block in runner.until_done().content if block.type == "text"))
