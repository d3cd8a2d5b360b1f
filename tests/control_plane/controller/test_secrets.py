"""Where a fleet's token goes, and who can read it."""

import base64

from tests.control_plane.steps import may
from tests.support.kubectl import fleet_manifest
from tests.support.waiting import eventually

KINDS = "rr,ws,pods,statefulsets,deployments,services,configmaps,networkpolicies,events"


def test_each_fleet_has_its_own_token_and_only_its_secret_holds_it(kubectl, simulated, installation):
    kubectl.apply(fleet_manifest("other", replicas=0))
    simulated.start(replicas=1)
    simulated.ending(simulated.post_sync(1))
    other = eventually(lambda: kubectl.get("secret", "other-token"))["data"]["token"]
    own = kubectl.get("secret", "policy-token")["data"]["token"]
    shown = kubectl("get", KINDS, "-o", "json").stdout + installation.operator.log.read_text()

    assert own != other and len(base64.b64decode(own)) >= 43
    assert simulated.token not in shown and own not in shown


def test_the_bridge_reads_no_secret_but_the_tokens_of_its_fleets(kubectl):
    requests = ("get secrets/policy-token", "get secrets/third-token", "list secrets", "create rr")
    allowed = [each for each in requests if may(kubectl, "rollout-fleet:rollout-fleet-bridge", each)]

    assert allowed == ["get secrets/policy-token"]
