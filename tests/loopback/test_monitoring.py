"""The metrics, the alert rules and the Grafana dashboard, judged by promtool."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import free_port, require_programs
from support.admin import JITTERY, StagedAdmin, make_path
from warpbench.namespaces import find_program

DEPLOY = Path(__file__).parents[2] / "deploy"
ALERTS = DEPLOY / "prometheus" / "alerts.yml"
GRAFANA = DEPLOY / "grafana" / "warpproxy.json"
# For each alert, series that must raise it and series that must not.
CASES = {
    "WarpproxyDown": {'up{job="warpproxy"}': ("0x20", "1x20")},
    "WarpproxyNotReady": {"warpproxy_ready": ("0x20", "1x18 0 0")},
    "WarpproxyFallback": {"warpproxy_congestion_fallback": ("1x20", "0x20")},
    "WarpproxyAtLimit": {"warpproxy_flows_refused_total": ("0+1x20", "7x20")},
    "WarpproxyNearFlowLimit": {
        "warpproxy_flows": ("90x20", "50x20"),
        "warpproxy_max_flows": ("100x20", "100x20"),
    },
    "WarpproxyPathCongested": {
        'warpproxy_path_verdict{verdict="both"}': ("1x20", "0x20"),
        'warpproxy_path_verdict{verdict="jitter"}': ("0x20", "1x20"),
        "warpproxy_path_queue_seconds": ("0.03x20", "0.03x20"),
    },
    "WarpproxyPathLossy": {
        "warpproxy_path_loss_ratio": ("0.05x20", "0.05x20"),
        "warpproxy_path_retransmitted_packets_total": ("0+600x20", "9x20"),
    },
    "WarpproxyStraggler": {"warpproxy_path_straggler": ("1x20", "0x18 1 1")},
    "WarpproxyInterfaceErrors": {
        "warpproxy_interface_errors_total": ("0+60x20", "60x20"),
        "warpproxy_interface_packets_total": ("0+60000x20", "0+60000x20"),
    },
    "WarpproxyInterfaceDrops": {
        "warpproxy_interface_drops_total": ("0+6000x20", "0+60x20"),
        "warpproxy_interface_packets_total": ("0+60000x20", "0+600x20"),
    },
}


def promtool(*arguments, text=None):
    require_programs("promtool")
    command = [find_program("promtool"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def metrics():
    with StagedAdmin() as admin:
        admin.paths = [make_path(1), make_path(2, **JITTERY)]
        return admin.request("/metrics")[1]


def test_metrics_follow_the_conventions(metrics, start_proxy):
    promtool("check", "metrics", text=metrics)
    proxy = start_proxy("--forward", f"127.0.0.1:{free_port()}=127.0.0.1:1")
    status, body = proxy.get("/metrics")
    assert status == 200
    promtool("check", "metrics", text=body)


@pytest.mark.parametrize("file", [ALERTS, GRAFANA])
def test_every_metric_in_use_is_exported(metrics, file):
    used = set(re.findall(r"\b(?:warpproxy|process)_\w+", file.read_text()))
    assert used
    assert used <= set(re.findall(r"^\w+", metrics, re.MULTILINE))


def test_grafanas_queries_parse(tmp_path):
    panels = json.loads(GRAFANA.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    rules = [
        {"record": f"query:{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    file = tmp_path / "rules.json"
    file.write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", file)


def test_each_alert_fires_for_its_fault_and_not_otherwise(tmp_path):
    assert set(re.findall(r"- alert: (\w+)", ALERTS.read_text())) == CASES.keys()
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": values[quiet]} for name, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
                    "eval_time": "20m",
                    "exp_samples": [] if quiet else [{"labels": "{}", "value": 1}],
                }
            ],
        }
        for alert, series in CASES.items()
        for quiet in (False, True)
    ]
    file = tmp_path / "tests.json"
    file.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    promtool("test", "rules", file)
