"""The OpenAI Agents SDK, over /v1/responses."""

from agents import Agent, Runner, function_tool
from task import MODEL, QUESTION, check, get_weather

# The SDK takes what precedes a slash for a provider, so a hub name needs the prefix.
agent = Agent(name="Forecaster", model=f"openai/{MODEL}", tools=[function_tool(get_weather)])
check(Runner.run_sync(agent, QUESTION).final_output)
