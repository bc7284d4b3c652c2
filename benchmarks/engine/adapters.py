"""What adapters cost a decode step at batch 32, each case beside its baseline."""

from pathlib import Path

from benchmarks.engine import floors
from benchmarks.engine.session import Session, change
from benchmarks.engine.table import PEER_DECODE
from benchmarks.workload import BASE, Adapters
from lorakeet.engine.messages import Residency
from lorakeet.models.layout import Layout
from lorakeet.models.spec import read_spec

NEWER_PEER = {0: 7.35, 32: 17.57}
"""vLLM 0.35.0 at batch 32, by the number of adapters. docs/performance.md has the conditions."""


def run(session: Session) -> None:
    driver, layout, plain = session.driver(), Layout(read_spec(session.model)), session.adapters(32)

    def step(adapters: Adapters, repeats: int = 1) -> float:
        return driver.decode_ms(32, adapters, repeats)

    add = session.table("Decode at batch 32", "case", "ms", "baseline", "baseline ms", "change")

    def row(case: str, ms: float, baseline: str, baseline_ms: float) -> None:
        add(case, ms, baseline, baseline_ms, change(ms, baseline_ms))

    alone = step(BASE, 3)
    driver.load(plain)
    curve = {0: step(BASE, 3)} | {count: step(plain[:count]) for count in (1, 2, 4, 8, 16, 32)}
    row("base, 32 adapters resident", curve[0], "none resident", alone)
    row("one request with an adapter", step([plain[0], *[None] * 31], 3), "base", curve[0])
    driver.drop(plain)

    driver.load(small := session.adapters(32, 8))
    without = step(small)
    driver.load(large := session.adapters(1, 256))
    row("32 of rank 8, one of rank 256 resident", step(small), "without that one", without)
    driver.drop(small + large)

    driver.load(mixed := [one for rank in (8, 16, 32, 64) for one in session.adapters(8, rank)])
    row("32 of ranks 8, 16, 32 and 64", step(mixed), "32 of rank 16", curve[32])
    driver.drop(mixed)

    first = driver.load((dora := session.adapters(32, dora=True))[:1])
    later = driver.load_ms(dora[1:])
    row("32 DoRA adapters", step(dora), "32 plain ones", curve[32])
    row("1 DoRA adapter", step(dora[:1]), "1 plain one", curve[1])
    driver.drop(dora)
    session.table("DoRA, file to servable", "first ms", "later ms")(first * 1e3, later)

    add = session.table("GPU memory of an adapter", "rank", "MB", "over its bfloat16 size")
    for rank in 8, 16, 64, 256:
        driver.events.clear()
        driver.load(one := session.adapters(1, rank))
        size = max(event.size_bytes for event in driver.events if isinstance(event, Residency))
        add(rank, size / 1e6, change(size, 2 * rank * sum(map(sum, layout.shapes.values()))))
        driver.drop(one)

    add = session.table("Step against adapters, batch 32", "adapters", "ms", "floor")
    least = {count: floors.decode_ms(layout, 32, count) for count in curve}
    for count, ms in curve.items():
        add(count, ms, least[count])
    if session.plot:
        plot(curve, least, session.plot)


def plot(ours: dict[int, float], least: dict[int, float], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, label, colour in (1, "vLLM 0.26", "#c0392b"), (2, "vLLM 0.26, fast options", "#e59866"):
        peer = {count: figures[column] for (batch, count), figures in PEER_DECODE.items() if batch == 32}
        axes.plot(list(peer), [ms or 0 for ms in peer.values()], "s:", color=colour, label=label)
    axes.plot(list(NEWER_PEER), list(NEWER_PEER.values()), "^:", color="#6c3483", label="vLLM 0.35")
    axes.plot(list(ours), list(ours.values()), "o-", color="#1e8449", label="Lorakeet")
    axes.plot(list(least), list(least.values()), "--", color="grey", label="memory floor")
    axes.set(xlabel="distinct rank-16 adapters in a batch of 32", ylabel="decode step, ms", xticks=list(ours))
    axes.set(title="Llama 3.1 8B's shape on one H100", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lorakeet"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
