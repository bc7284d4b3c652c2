import re
from pathlib import Path

import yaml

from tools.local_cluster.cluster import CHART
from tools.programs import ROOT, output, promtool

CASES = Path(__file__).with_name("alerts.yaml")
RULES = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]


def test_promtool_passes_every_case():
    assert "SUCCESS" in output([promtool(), "test", "rules", CASES])


def test_each_alert_has_a_case_in_which_it_fires_and_one_in_which_it_does_not():
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    covered = {(check["alertname"], "exp_alerts" in check) for check in checks}
    assert covered == {(rule["alert"], fires) for rule in RULES for fires in (True, False)}


def test_each_alert_points_at_its_own_section_of_the_runbook():
    sections = re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert [rule["annotations"]["runbook"] for rule in RULES] == [
        f"docs/runbook.md#{s.lower()}" for s in sections
    ]
    assert [rule["alert"] for rule in RULES] == sections
