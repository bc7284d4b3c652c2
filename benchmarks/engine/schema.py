"""What a JSON schema on every request costs a decode step at batch 128."""

import json
import time

from llguidance import LLMatcher
from transformers import AutoTokenizer

from benchmarks.engine.session import Session, change
from benchmarks.workload import GREEDY, Adapters, Driver
from lorakeet.engine.messages import Abort, SamplingParams, Token

BATCH, TOKENS = 128, 128
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "role", "active"],
    "additionalProperties": False,
}
# Random weights would end a short document early, or never leave an unbounded string.
SCHEMAS = {
    "a list of records": {"type": "array", "items": _PERSON, "minItems": 50},
    "a free string": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}


def _decode_ms(driver: Driver, adapters: Adapters, sampling: SamplingParams) -> float:
    """The mean time for each request to gain a token, once all have begun.

    A missed step counts against it.
    """
    requests = driver.requests(BATCH, 4 * TOKENS, adapters, sampling)
    for request in requests:
        driver.engine.send(request)
    started: set[int] = set()
    while len(started) < BATCH:
        started.update(event.id for event in driver.step() if type(event) is Token)
    start, tokens = time.perf_counter(), 0
    while tokens < BATCH * TOKENS:
        tokens += sum(type(event) is Token for event in driver.step())
    seconds = time.perf_counter() - start
    for request in requests:
        driver.engine.send(Abort(request.id))
    driver.drain()
    return seconds / tokens * BATCH * 1e3


def run(session: Session) -> None:
    AutoTokenizer.from_pretrained(session.tokenizer).save_pretrained(session.model)
    driver = session.driver()
    driver.load(adapters := session.adapters(32))
    row = session.table("Decode ms at batch 128, 32 adapters", "output", "ms", "over greedy")
    row("unconstrained", greedy := _decode_ms(driver, adapters, GREEDY), None)
    for case, schema in SCHEMAS.items():
        sampling = SamplingParams(grammar=LLMatcher.grammar_from_json_schema(json.dumps(schema)))
        driver.seconds(BATCH, 1, adapters, sampling)
        row(case, ms := _decode_ms(driver, adapters, sampling), change(ms, greedy))
    driver.drop(adapters)
