"""Builds queries for the deployment that a dashboard's variables choose."""


def series(metric: str, *matchers: str) -> str:
    chosen = ['namespace="$namespace"', 'lorakeet_dev_deployment="$deployment"', *matchers]
    return f"{metric}{{{', '.join(chosen)}}}"


def of_operator(metric: str) -> str:
    """The operator's series carry its own pod's `namespace`, so it names resources with other labels."""
    return f'sum by (state) ({metric}{{resource_namespace="$namespace", deployment="$deployment"}})'


def operator_rate(metric: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({metric}[$__rate_interval]))"


def total(metric: str, *matchers: str, by: str = "") -> str:
    return f"sum by ({by}) ({series(metric, *matchers)})"


def rate(metric: str, *matchers: str, by: str = "") -> str:
    return f"sum by ({by}) (rate({series(metric, *matchers)}[$__rate_interval]))"


def mean(metric: str, *matchers: str, by: str = "") -> str:
    return f"{rate(f'{metric}_sum', *matchers, by=by)} / {rate(f'{metric}_count', *matchers, by=by)}"


def percentile(rank: int, metric: str, *matchers: str, by: str = "le") -> str:
    return f"histogram_quantile({rank / 100}, {rate(f'{metric}_bucket', *matchers, by=by)})"
