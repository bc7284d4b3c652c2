"""400 adapters of Zipf popularity with GPU room for 128, beside the same with room for all."""

import numpy as np

from benchmarks.engine.session import Session, change
from lorakeet.engine.messages import LoadStageDone

KNOWN, ROOM, RUNNING, REQUESTS = 400, 128, 128, 640
ADAPTER_BYTES = 84_000_000


def run(session: Session) -> None:
    adapters, random = session.adapters(KNOWN), np.random.default_rng(0)
    popularity = 1 / np.arange(1, KNOWN + 1)
    asked = [adapters[index] for index in random.choice(KNOWN, REQUESTS, p=popularity / popularity.sum())]
    row = session.table("Zipf popularity", "GPU room, adapters", "uploads", "output tokens/s", "change")
    rates = []
    for device, host in (KNOWN, 4), (ROOM, KNOWN):
        driver = session.driver(
            max_num_seqs=RUNNING,
            adapter_device_bytes=device * ADAPTER_BYTES,
            adapter_host_bytes=host * ADAPTER_BYTES,
        )
        # The rarest first, so that those left on the smaller GPU budget are the least useful.
        driver.load(adapters[::-1])
        driver.events.clear()
        rates.append(REQUESTS * 128 / driver.seconds(REQUESTS, 128, asked))
        row(
            device,
            sum(isinstance(event, LoadStageDone) for event in driver.events),
            rates[-1],
            change(rates[-1], rates[0]),
        )
