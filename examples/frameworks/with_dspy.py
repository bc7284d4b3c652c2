"""DSPy's ReAct."""

import dspy
from task import MODEL, QUESTION, check, get_weather

dspy.configure(lm=dspy.LM(f"openai/{MODEL}", cache=False))
check(dspy.ReAct("question -> answer", tools=[get_weather], max_iters=3)(question=QUESTION).answer)
