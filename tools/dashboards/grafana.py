"""Grafana's dashboard JSON, for the one kind of panel that is used."""

import json
from dataclasses import dataclass
from typing import Any

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS, _WIDTH, _HEIGHT = 3, 8, 8
# Every server pod has this series from its start.
_ALWAYS_THERE = "lorakeet_cpu_limit_cores"
# "All" also matches the empty label: the base model's, and that of keys with full access.
_SEVERAL = {
    "multi": True,
    "includeAll": True,
    "allValue": ".*",
    "current": {"text": "All", "value": "$__all"},
}
_DASHBOARD_LINKS = {
    "type": "dashboards",
    "tags": ["lorakeet"],
    "title": "Lorakeet",
    "tooltip": "",
    "icon": "dashboard",
    "asDropdown": False,
    "targetBlank": False,
    "includeVars": True,
    "keepTime": True,
}


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    description: str
    queries: dict[str, str]
    """PromQL by legend."""


@dataclass(frozen=True)
class Dashboard:
    title: str
    panels: list[Panel]
    label: str
    """The label that a variable of the same name chooses values of: one, several or all."""
    label_source: str
    """The series whose values of that label are offered."""


def dashboard(name: str, board: Dashboard) -> str:
    chosen = _variable(board.label, f"label_values({board.label_source}, {board.label})")
    variables = [
        {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"},
        _variable("namespace", f"label_values({_ALWAYS_THERE}, namespace)"),
        _variable(
            "deployment", f'label_values({_ALWAYS_THERE}{{namespace="$namespace"}}, lorakeet_dev_deployment)'
        ),
        chosen | _SEVERAL,
    ]
    content = {
        "uid": f"lorakeet-{name}",
        "title": f"Lorakeet / {board.title}",
        "tags": ["lorakeet"],
        "schemaVersion": 39,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "links": [_DASHBOARD_LINKS],
        "templating": {"list": variables},
        "panels": [_panel(index, panel) for index, panel in enumerate(board.panels)],
    }
    return json.dumps(content, indent=2) + "\n"


def _variable(name: str, query: str) -> dict[str, Any]:
    on_time_range_change, alphabetical = 2, 1
    return {
        "name": name,
        "label": name.capitalize(),
        "type": "query",
        "datasource": _SOURCE,
        "query": query,
        "refresh": on_time_range_change,
        "sort": alphabetical,
    }


def _panel(index: int, panel: Panel) -> dict[str, Any]:
    row, column = divmod(index, _COLUMNS)
    return {
        "id": index + 1,
        "type": "timeseries",
        "title": panel.title,
        "description": panel.description,
        "datasource": _SOURCE,
        "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
        "fieldConfig": {"defaults": {"unit": panel.unit, "min": 0}, "overrides": []},
        "options": {"tooltip": {"mode": "multi", "sort": "desc"}},
        "targets": [
            {"refId": chr(ord("A") + number), "expr": expression, "legendFormat": legend}
            for number, (legend, expression) in enumerate(panel.queries.items())
        ],
    }
