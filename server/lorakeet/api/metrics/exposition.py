"""Writes metrics in Prometheus's text format.

Gateway API's endpoint picker scrapes every 50 ms, on the loop that streams tokens. prometheus_client escapes
and sorts every label at every scrape, which for a few hundred adapters takes longer than a decode step.
Here labels are written once, and a histogram is written again only when it has changed.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterable, Sequence

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def labels(**values: object) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in values.items())


def family(name: str, kind: str, help: str, lines: Iterable[str]) -> str:
    return f"# HELP {name} {help}\n# TYPE {name} {kind}\n{''.join(lines)}"


def single(name: str, kind: str, help: str, value: float, labels: str = "") -> str:
    return family(name, kind, help, [f"{name}{{{labels}}} {value}\n" if labels else f"{name} {value}\n"])


class Histogram:
    def __init__(self, name: str, labels: str, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0
        self._series = [f'{name}_bucket{{{labels},le="{bound}"}}' for bound in (*map(float, bounds), "+Inf")]
        self._series += [f"{name}_count{{{labels}}}", f"{name}_sum{{{labels}}}"]
        self._text = ""

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value
        self._text = ""

    def text(self) -> str:
        if not self._text:
            totals = list(itertools.accumulate(self._counts))
            values = [*totals, totals[-1], self._sum]
            self._text = "".join([f"{s} {value}\n" for s, value in zip(self._series, values, strict=True)])
        return self._text


class Histograms:
    """One histogram for each of a fixed set of label values."""

    def __init__(self, name: str, help: str, bounds: Sequence[float], **values: Sequence[str]) -> None:
        self._name, self._help = name, help
        self._by_labels = {
            key: Histogram(name, labels(**dict(zip(values, key, strict=True))), bounds)
            for key in itertools.product(*values.values())
        }

    def of(self, *values: str) -> Histogram:
        return self._by_labels[values]

    def text(self) -> str:
        return family(self._name, "histogram", self._help, [each.text() for each in self._by_labels.values()])
