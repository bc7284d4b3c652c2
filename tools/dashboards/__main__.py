from pathlib import Path

from tools.dashboards.grafana import dashboard
from tools.dashboards.panels import DASHBOARDS
from tools.dashboards.tenants import TENANTS
from tools.programs import ROOT

FOLDER = ROOT / "charts/lorakeet/dashboards"


def files() -> dict[Path, str]:
    boards = DASHBOARDS | {"tenants": TENANTS}
    return {FOLDER / f"{name}.json": dashboard(name, board) for name, board in boards.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
