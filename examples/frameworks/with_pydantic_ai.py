"""pydantic-ai, over /v1/responses."""

from pydantic_ai import Agent
from task import MODEL, QUESTION, check, get_weather

agent = Agent(f"openai:{MODEL}", tools=[get_weather])
check(agent.run_sync(QUESTION).output)
