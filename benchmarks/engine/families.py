"""Other models' shapes, with no adapter and with 32 of rank 16."""

from benchmarks.engine import floors
from benchmarks.engine.session import Session
from benchmarks.workload import BASE, write_model
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

SHAPES = ["phi-3-mini", "mistral-nemo", "gemma-2b", "deepseek-v2-lite"]


def run(session: Session) -> None:
    columns = ["batch 1 ms", "floor", "batch 32 ms", "floor ", "output tokens/s", "ceiling"]
    row = session.table("Other shapes", "shape", "adapters", *columns)
    for shape in SHAPES:
        model = write_model(session.folder / shape, shape)
        layout = Layout(read_spec(model))
        # An adapter of every expert is 0.6 GB.
        room = (
            {"adapter_device_bytes": 20 << 30, "adapter_host_bytes": 2 << 30} if layout.spec.experts else {}
        )
        driver = session.driver(model, **room)
        for count, experts in [(0, False), (32, False), *[(32, True)] * bool(room)]:
            driver.load(adapters := session.adapters(count, model=model, experts=experts))
            cells = []
            for batch in 1, 32:
                least = floors.decode_ms(layout, batch, min(count, batch), experts)
                cells += [driver.decode_ms(batch, adapters or BASE), least]
            cells += [
                driver.tokens_per_second(adapters or BASE),
                floors.tokens_per_second(layout, count, experts),
            ]
            row(shape, f"{count}, on experts too" if experts else count, *cells)
            driver.drop(adapters)
