"""Decode at batch 1 for the shape of Qwen3-30B-A3B, where kernel launches cost as much as reading weights."""

from benchmarks.engine import floors
from benchmarks.engine.session import Session
from benchmarks.workload import BASE, Adapters, write_model
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec


def run(session: Session) -> None:
    model = write_model(session.folder / "qwen3-30b-a3b", "qwen3-30b-a3b")
    layout = Layout(read_spec(model))
    # An adapter on every expert is 1.7 GB.
    driver = session.driver(model, max_num_seqs=8, adapter_device_bytes=2 << 30, adapter_host_bytes=2 << 30)
    row = session.table("Qwen3-30B-A3B, decode at batch 1", "adapter", "ms", "floor")
    cases: dict[str, tuple[Adapters, int, bool]] = {
        "none": (BASE, 0, False),
        "on attention": (session.adapters(1, model=model), 1, False),
        "on attention, the router and every expert": (
            session.adapters(1, model=model, experts=True),
            1,
            True,
        ),
    }
    for case, (adapters, count, experts) in cases.items():
        row(case, driver.decode_ms(1, adapters, repeats=3), floors.decode_ms(layout, 1, count, experts))
