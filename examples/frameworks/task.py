"""The question and the tool that every example shares. The answer cannot be guessed without the tool."""

import os

MODEL = os.environ["MODEL"]
QUESTION = "Call get_weather for Oslo, and tell me the temperature."

_asked: list[str] = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    _asked.append(city)
    return f"It is 17 degrees and foggy in {city}."


def check(answer: object) -> None:
    print(answer)
    if not (_asked and "17" in str(answer)):
        raise SystemExit(f"The answer does not come from the tool, which was asked about {_asked}")
