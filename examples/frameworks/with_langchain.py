"""LangChain's agent, over /v1/chat/completions."""

from langchain.agents import create_agent
from task import MODEL, QUESTION, check, get_weather

agent = create_agent(f"openai:{MODEL}", tools=[get_weather])
check(agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})["messages"][-1].text)
