"""What the trainer's role and the bridge may change, under the chart's roles and admission policies."""

import functools

import pytest
import yaml

from tests.control_plane.installation import CHART
from tests.support.kubectl import fleet_manifest, sync_manifest
from tests.support.processes import ROOT

BRIDGE = "--as=system:serviceaccount:rollout-fleet:rollout-fleet-bridge"
TEMPLATE = {"spec": {"nodeSelector": {"pool": "a"}}}
HARMLESS = [
    {"spec": {"state": "Asleep", "sleepLevel": 2, "weightsAwake": True, "pausePolicy": "Keep"}},
    {"spec": {"replicas": 2, "pausedUntil": "2030-01-01T00:00:00Z"}},
    {"metadata": {"annotations": {"rolloutfleet.dev/epoch": "3"}}},
]
HARMFUL = [
    {"spec": {"podTemplate": {"spec": {"serviceAccountName": "admin"}}}},
    {"spec": {"podTemplate": None}},
    {"spec": {"engine": {"image": "example.test/other"}}},
    {"spec": {"hybrid": {"trainer": {"image": "example.test/other"}}}},
    {"spec": {"weightStore": {"uri": "s3://bucket", "secretName": "other"}}},
    {"spec": {"gateway": {"auth": "Disabled"}}},
    {"metadata": {"labels": {"team": "other"}}},
    {"metadata": {"annotations": {"example.test/owner": "other"}}},
    {"metadata": {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": None}}},
]


@pytest.fixture
def trainer(kubectl):
    account = f"{kubectl.namespace}:trainer"
    kubectl(
        "create", "rolebinding", "t", "--clusterrole=rollout-fleet-trainer", f"--serviceaccount={account}"
    )
    for name in ("policy", "unlisted"):
        kubectl.apply(fleet_manifest(name, replicas=0, podTemplate=TEMPLATE))
    return f"--as=system:serviceaccount:{account}"


def test_trainer_and_bridge_steer_listed_fleets_and_cannot_change_their_pods(kubectl, trainer):
    for account in (trainer, BRIDGE):

        def refusal(patch, name="policy", account=account):
            return kubectl.patch("rr", name, patch, account, "--dry-run=server", check=False).stderr

        assert [refusal(patch) for patch in HARMLESS] == [""] * len(HARMLESS)
        assert [patch for patch in HARMFUL if "may change only" not in refusal(patch)] == []
        assert "is forbidden" in refusal(HARMLESS[0], "unlisted")
    for patch in HARMFUL:
        kubectl.patch("rr", "policy", patch, "--dry-run=server")


def test_a_trainer_creates_no_fleet_and_syncs_only_listed_ones(kubectl, trainer):
    def refusal(manifest):
        return kubectl("create", "-f-", trainer, stdin=yaml.safe_dump(manifest), check=False).stderr

    assert "cannot create" in refusal(fleet_manifest("own"))
    assert "trainer.fleets" in refusal(sync_manifest(1, fleet="unlisted"))
    assert refusal(sync_manifest(1)) == ""


def test_the_right_to_create_fleets_is_a_value_of_the_chart(admin):
    render = functools.partial(
        admin.run, "helm", "template", CHART, "-s", "templates/trainer-rbac.yaml", "--set=image.repository=x"
    )

    def verbs(*values):
        return yaml.safe_load(render(*values).stdout)["rules"][0]["verbs"]

    assert set(verbs("--set=trainer.createFleets=true")) - set(verbs()) == {"create"}


def test_the_rules_on_extra_args_leave_room_in_the_api_servers_budget_for_more_flags(admin):
    crd = yaml.safe_load((ROOT / "crds/rolloutreplicas.yaml").read_text())
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    extra_args = spec["properties"]["engine"]["properties"]["extraArgs"]
    extra_args["maxItems"] = extra_args["maxItems"] * 5 // 4  # as costly as patterns a quarter longer

    admin.apply(crd, "--dry-run=server", "--server-side", "--force-conflicts")
