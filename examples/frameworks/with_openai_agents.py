"""The OpenAI Agents SDK, over /v1/responses."""

from agents import Agent, Runner, function_tool
from task import MODEL, QUESTION, check, get_weather

agent = Agent(name="Forecaster", model=MODEL, tools=[function_tool(get_weather)])
check(Runner.run_sync(agent, QUESTION).final_output)
