"""How long a quiet flow's short request waits beside a flow that keeps 2,048 requests waiting."""

import statistics
import time

from benchmarks.engine.session import Session
from benchmarks.workload import Driver
from lorakeet.engine.messages import Abort, AdapterRef, StepStats, Token

WAITING, RUNNING, PROBES = 2048, 256, 8
CASES = {"prompts of 512, being prefilled": (512, 2), "answers of 4,000 fill the batch": (32, 10)}
"""The busy flow's prompt length, and the steps that it runs before the first quiet request."""


def _first_token(driver: Driver, adapter: AdapterRef) -> tuple[int, float]:
    """In steps that ended, the one under way included, and in seconds."""
    (request,) = Driver(driver.engine, prompt_tokens=32).requests(1, 1, [adapter])
    request.id = next(driver.ids)
    driver.engine.send(request)
    start, steps = time.perf_counter(), 0
    while True:
        events = driver.step()
        steps += sum(type(event) is StepStats for event in events)
        if any(type(event) is Token and event.id == request.id for event in events):
            return steps, time.perf_counter() - start


def run(session: Session) -> None:
    engine = session.driver().engine
    busy, quiet = session.adapters(2)
    row = session.table(
        "A quiet flow's first token", "the busy flow", "median steps", "most steps", "most ms"
    )
    for case, (prompt_tokens, steps_before) in CASES.items():
        driver = Driver(engine, prompt_tokens)
        driver.load([busy, quiet])
        for request in (requests := driver.requests(WAITING + RUNNING, 4000, [busy])):
            engine.send(request)
        waits = []
        for _ in range(PROBES):
            for _ in range(steps_before):
                driver.step()
            waits.append(_first_token(driver, quiet))
        steps, seconds = zip(*waits, strict=True)
        row(case, round(statistics.median(steps)), max(steps), max(seconds) * 1e3)
        for request in requests:
            engine.send(Abort(request.id))
        driver.drop([busy, quiet])
