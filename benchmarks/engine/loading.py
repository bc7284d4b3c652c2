"""How long an adapter takes to load, and what running streams feel of it."""

import statistics
import time

import numpy as np

from benchmarks.engine.session import Session, change
from benchmarks.workload import Driver, copies
from lorakeet.engine.messages import AdapterRef, Drop, Load, Loaded, LoadStageDone, Token

LOADS_PER_SECOND = 10


def run(session: Session) -> None:
    driver = session.driver()
    row = session.table("Loading, ms", "adapter", "file to servable", "of that, host to GPU")
    for rank, float32 in (16, False), (16, True), (64, False):
        driver.events.clear()
        ms = driver.load_ms(adapters := session.adapters(9, rank, float32=float32))
        uploads = [e.seconds for e in driver.events if isinstance(e, LoadStageDone) and e.stage == "upload"]
        row(
            f"rank {rank}, saved in {'float32' if float32 else 'bfloat16'}",
            ms,
            statistics.median(uploads) * 1e3,
        )
        driver.drop(adapters)

    driver.load(serving := session.adapters(8))
    row = session.table("Inter-token ms of 32 streams", "loads a second", "median", "p99", "change in p99")
    quiet, _ = _stream(driver, serving, [])
    busy, rate = _stream(driver, serving, copies(serving, 100, "new"))
    for loads, gaps in (0, quiet), (rate, busy):
        p99 = float(np.percentile(gaps, 99))
        row(loads, float(np.median(gaps)), p99, change(p99, float(np.percentile(quiet, 99))))
    driver.drop(serving)


def _stream(driver: Driver, serving: list[AdapterRef], coming: list[AdapterRef]) -> tuple[list[float], float]:
    """The gaps between one stream's tokens, once all prompts are done; and the loads in a second."""
    requests = driver.requests(32, 640, serving)
    for request in requests:
        driver.engine.send(request)
    times: list[float] = []
    loading: dict[int, AdapterRef] = {}
    sent = 0
    while driver.engine.busy:
        for event in driver.step():
            if isinstance(event, Token) and event.id == requests[-1].id:
                times.append(time.perf_counter())
            elif isinstance(event, Loaded):
                driver.engine.send(Drop(loading.pop(event.id).revision))
        if times and sent < min((times[-1] - times[0]) * LOADS_PER_SECOND, len(coming)):
            loading[command := next(driver.ids)] = coming[sent]
            driver.engine.send(Load(command, coming[sent]))
            sent += 1
    return (np.diff(times) * 1e3).tolist(), sent / (times[-1] - times[0])
