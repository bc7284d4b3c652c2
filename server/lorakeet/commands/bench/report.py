"""A benchmark's figures, as JSON and as a table. Pure."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from lorakeet.commands.bench.stream import Outcome

_LATENCIES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "end_to_end_ms": "end to end"}


def summarize(outcomes: Sequence[Outcome], base: str, seconds: float) -> dict[str, Any]:
    groups = {
        "all": outcomes,
        "base": [outcome for outcome in outcomes if outcome.model == base],
        "adapters": [outcome for outcome in outcomes if outcome.model != base],
    }
    return {
        "seconds": seconds,
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common(10)),
        **{name: _group(group, seconds) for name, group in groups.items()},
    }


def _group(outcomes: Sequence[Outcome], seconds: float) -> dict[str, Any]:
    good = [outcome for outcome in outcomes if not outcome.error]
    prompt, output = sum(each.prompt_tokens for each in good), sum(each.output_tokens for each in good)
    per_token = [(o.seconds - o.chunks[0]) / (o.output_tokens - 1) for o in good if o.output_tokens > 1]
    return {
        "completed": len(good),
        "failed": len(outcomes) - len(good),
        "prompt_tokens": prompt,
        "cached_tokens": sum(each.cached_tokens for each in good),
        "output_tokens": output,
        "requests_per_second": len(good) / seconds,
        "output_tokens_per_second": output / seconds,
        "total_tokens_per_second": (prompt + output) / seconds,
        "ttft_ms": _statistics([each.chunks[0] for each in good]),
        "tpot_ms": _statistics(per_token),
        "itl_ms": _statistics([b - a for each in good for a, b in itertools.pairwise(each.chunks)]),
        "end_to_end_ms": _statistics([each.seconds for each in good]),
    }


def _statistics(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = 1000 * np.array(seconds)
    median, p99 = np.percentile(values, [50, 99])
    return {"mean": float(values.mean()), "median": float(median), "p99": float(p99)}


def table(summary: dict[str, Any]) -> str:
    groups = {name: summary[name] for name in ("all", "base", "adapters")}
    groups = {name: group for name, group in groups.items() if group["completed"] or group["failed"]}

    def row(label: str, cells: Sequence[object]) -> str:
        return f"{label:<24}" + "".join(f"{f'{c:,.2f}' if isinstance(c, float) else c!s:>12}" for c in cells)

    lines = [row(f"in {summary['seconds']:.2f} s", list(groups))]
    for key in summary["all"]:
        figures = [group[key] for group in groups.values()]
        if key not in _LATENCIES:
            lines.append(row(key.replace("_per_second", "/s").replace("_", " "), figures))
            continue
        for which in ("mean", "median", "p99"):
            lines.append(
                row(f"{_LATENCIES[key]} {which}, ms", [each[which] if each else "-" for each in figures])
            )
    lines += [f"{count} failed: {error}" for error, count in summary["errors"].items()]
    return "\n".join(lines)
