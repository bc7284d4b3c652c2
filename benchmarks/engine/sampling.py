"""What sampling settings cost a decode step, on the shape of Qwen2.5-7B with 32 adapters."""

from benchmarks.engine.session import Session, change
from benchmarks.workload import GREEDY, SAMPLED, write_model
from lorakeet.engine.messages import SamplingParams

CASES = {
    "Qwen 2.5's defaults": SAMPLED,
    "Llama 3's defaults": SamplingParams(temperature=0.6, top_p=0.9),
    "presence, frequency and 300 biases": SamplingParams(
        presence_penalty=0.5, frequency_penalty=0.5, logit_bias=dict.fromkeys(range(0, 150_000, 500), -1.0)
    ),
}


def run(session: Session) -> None:
    model = write_model(session.folder / "qwen2.5-7b", "qwen2.5-7b")
    driver = session.driver(model)
    driver.load(adapters := session.adapters(32, model=model))
    row = session.table("Qwen2.5-7B, decode ms", "batch", "sampling", "ms", "over greedy")
    for batch in 32, 128:
        row(batch, "greedy", greedy := driver.decode_ms(batch, adapters, sampling=GREEDY), None)
        for case, sampling in CASES.items():
            row(batch, case, ms := driver.decode_ms(batch, adapters, sampling=sampling), change(ms, greedy))
    driver.drop(adapters)
