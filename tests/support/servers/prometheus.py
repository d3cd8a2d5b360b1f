"""A real Prometheus that finds its targets in Kubernetes, by the chart's own PodMonitors."""

import json
import math
import re
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.support.processes import ROOT, Process, hack_output, loopback_address

CHART = ROOT / "charts/rollout-fleet"
_POD = "__meta_kubernetes_pod_"


def render_monitoring(kubectl, release):
    """Returns the manifests that the chart makes with all of `monitoring` turned on, by kind."""
    values = ",".join(f"monitoring.{part}.enabled=true" for part in ("podMonitor", "rules", "dashboard"))
    flags = (
        f"--namespace={release}",
        "--show-only=templates/monitoring.yaml",
        f"--set=image.repository=example.test/rollout-fleet,{values}",
    )
    text = kubectl.run("helm", "template", release, CHART, *flags).stdout
    rendered = {}
    for manifest in yaml.safe_load_all(text):
        rendered.setdefault(manifest["kind"], []).append(manifest)
    return rendered


def dashboard_queries(dashboard, namespace, fleet):
    """Returns each query by its panel's title and its legend, with Grafana's variables filled in."""
    variables = {"$namespace": namespace, "$fleet": fleet, "$__rate_interval": "10m"}
    return {
        (panel["title"], target["legendFormat"]): re.sub(
            r"\$\w+", lambda name: variables[name[0]], target["expr"]
        )
        for panel in dashboard["panels"]
        for target in panel["targets"]
    }


def scrape_configs(monitor, kubeconfig):
    """Translates the fields of a PodMonitor that the chart uses, in the Prometheus Operator's place."""
    spec, metadata = monitor["spec"], monitor["metadata"]
    discovery = {"role": "pod", "kubeconfig_file": kubeconfig}
    if not spec.get("namespaceSelector", {}).get("any"):
        discovery["namespaces"] = {"names": [metadata["namespace"]]}
    kept = {f"label_{name}": value for name, value in spec["selector"].get("matchLabels", {}).items()}
    for expression in spec["selector"].get("matchExpressions", ()):
        kept[f"labelpresent_{expression['key']}"] = {"Exists": "true"}[expression["operator"]]
    for endpoint in spec["podMetricsEndpoints"]:
        relabelings = [
            {"action": "keep", "source_labels": [_POD + re.sub(r"\W", "_", name)], "regex": value}
            for name, value in (kept | {"container_port_name": endpoint["port"]}).items()
        ]
        relabelings.append({"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"})
        relabelings.append({"source_labels": [_POD + "name"], "target_label": "pod"})
        for own in endpoint["relabelings"]:
            relabelings.append({name.replace("Label", "_label"): value for name, value in own.items()})
        yield {
            "job_name": f"{metadata['name']}/{endpoint['port']}",
            "honor_labels": endpoint.get("honorLabels", False),
            "kubernetes_sd_configs": [discovery],
            "relabel_configs": relabelings,
        }


class Prometheus:
    def __init__(self, rendered, kubeconfig, folder, more_jobs=()):
        (rules,) = rendered["PrometheusRule"]
        jobs = [job for monitor in rendered["PodMonitor"] for job in scrape_configs(monitor, kubeconfig)]
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [*jobs, *more_jobs],
        }
        (folder / "rules.yaml").write_text(json.dumps(rules["spec"]))
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        self._address = f"{loopback_address()}:9090"
        command = [
            f"{hack_output('tools', 'monitoring')}/prometheus",
            f"--config.file={folder}/prometheus.yaml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={self._address}",
        ]
        self._process = Process(command, folder / "prometheus.log")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()

    def values(self, query):
        """Returns the numbers that a query gives now. There are none while Prometheus starts."""
        self._process.check()
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
                result = json.load(reply)["data"]["result"]
        except urllib.error.URLError as error:
            assert getattr(error, "code", 503) == 503, f"{query}: {error.read()}"
            return []
        return sorted(value for each in result if not math.isnan(value := float(each["value"][1])))
