"""What the operator must not take on trust: a pod's labels, a node's silence, and a pause that is over."""

import json
import time
from datetime import UTC, datetime, timedelta
from functools import partial

from aiohttp import web

from rollout_fleet.protocol.replica import AGENT_PORT
from tests.support.kubectl import RUNNING, fleet_manifest
from tests.support.processes import loopback_address
from tests.support.waiting import eventually

OUT_OF_SERVICE = "node.kubernetes.io/out-of-service:NoExecute"


def test_a_pod_that_only_has_the_fleets_labels_is_never_called(kubectl, simulated):
    fleet, address, calls = simulated.start(1), loopback_address(), []

    async def note(request):
        calls.append(request.path)
        return web.Response(status=404)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", note)
    simulated.serve(app, address, AGENT_PORT)
    template = kubectl.get("statefulset", "policy")["spec"]["template"]
    metadata = template["metadata"] | {"name": "debug-0"}
    kubectl.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
    kubectl.patch("pod", "debug-0", {"status": RUNNING | {"podIP": address}}, "--subresource=status")

    assert simulated.ending(simulated.post_sync(1)) == ("Complete", "Served")
    assert (calls, fleet.status().replicas) == ([], 1)


def test_a_pod_on_a_silent_node_is_replaced_only_once_the_node_is_out_of_service(kubectl):
    """Each half takes up to 20 s, so they run side by side, in a fleet and on a node of one name."""

    def uid(name):
        return (kubectl.get("pod", f"{name}-0") or {}).get("metadata", {}).get("uid")

    def shows_lost_node():
        kubectl("annotate", "--overwrite", "rr/silent", f"look={time.time()}")  # This starts a reconcile.
        return kubectl.condition("rr", "silent", "Ready").get("reason") == "NodeLost"

    names = "silent", "retired"
    try:
        for name in names:
            node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
            kubectl("create", "-f", "-", stdin=json.dumps(node))
            kubectl.apply(fleet_manifest(name, podTemplate={"spec": {"nodeName": name}}))
        before = {name: eventually(partial(uid, name)) for name in names}
        kubectl("delete", "pod", "silent-0", "retired-0", "--grace-period=1", "--wait=false")
        kubectl("taint", "node", "retired", OUT_OF_SERVICE)

        eventually(shows_lost_node, interval=1)
        eventually(lambda: uid("retired") not in (before["retired"], None), interval=1)
        assert uid("silent") == before["silent"]
        assert OUT_OF_SERVICE in kubectl.condition("rr", "silent", "Ready")["message"]
    finally:
        kubectl("delete", "node", *names)


def test_a_pause_by_kubectl_holds_after_a_timed_one(kubectl, simulated):
    def pause(**fields):
        kubectl.patch("rr", "policy", {"spec": {"state": "Paused", **fields}})

    def await_plain_serving():
        eventually(lambda: "pausedUntil" not in kubectl.get("rr", "policy")["spec"], timeout=8)
        assert kubectl.get("rr", "policy")["spec"]["state"] == "Serving"

    fleet = simulated.start(1)
    pause(pausedUntil=(datetime.now(UTC) + timedelta(hours=1)).isoformat())
    kubectl.patch("rr", "policy", {"spec": {"state": "Serving"}})
    await_plain_serving()
    pause(pausedUntil=(datetime.now(UTC) + timedelta(seconds=2)).isoformat())
    await_plain_serving()

    pause()
    eventually(lambda: fleet.status().state == "Paused")
    time.sleep(0.5)
    assert kubectl.get("rr", "policy")["spec"]["state"] == "Paused"


def test_a_fleet_goes_on_if_the_cluster_refuses_to_let_the_operator_end_its_pause(kubectl, simulated):
    def of_kind(kind, **spec):
        version = "admissionregistration.k8s.io/v1"
        return {"apiVersion": version, "kind": kind, "metadata": {"name": "frozen"}, "spec": spec}

    def is_refused():
        dry_run = kubectl.patch("rr", "policy", {"spec": {"replicas": 2}}, "--dry-run=server", check=False)
        return "frozen" in dry_run.stderr

    simulated.start(1)
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["UPDATE"]}
    policy = of_kind(
        "ValidatingAdmissionPolicy",
        matchConstraints={
            "resourceRules": [rule | {"resources": ["rolloutreplicas"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": kubectl.namespace}},
        },
        validations=[{"expression": "object.spec.state == 'Paused'"}],
    )
    binding = of_kind("ValidatingAdmissionPolicyBinding", policyName="frozen", validationActions=["Deny"])
    try:
        kubectl.apply(policy)
        kubectl.apply(binding)
        eventually(is_refused)
        kubectl.patch("rr", "policy", {"spec": {"state": "Paused", "pausedUntil": "2020-01-01T00:00:00Z"}})

        assert simulated.ending(simulated.post_sync(1)) == ("Complete", "Served")
    finally:
        kubectl("delete", "validatingadmissionpolicybinding,validatingadmissionpolicy", "frozen")
