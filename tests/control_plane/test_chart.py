"""The chart: its values, the rights that it gives, and an installation in one namespace."""

import pytest

from tests.control_plane.installation import CHART, Installation
from tests.control_plane.steps import may
from tests.support.kubectl import fleet_manifest
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        ("image.tag=1", "Set image.repository"),
        ("image.pullPolicy=Sometimes", "pullPolicy"),
        ("imag.tag=1", "imag"),
    ],
)
def test_bad_values_are_refused(admin, value, advice):
    assert advice in admin.run("helm", "template", CHART, "--set", value, check=False).stderr


@pytest.mark.parametrize(
    "request_", ["list secrets", "patch secrets", "create pods", "create rr", "delete rr"]
)
def test_the_operator_has_no_right_that_it_does_not_use(kubectl, request_):
    assert may(kubectl, "rollout-fleet:rollout-fleet-operator", "create secrets")
    assert not may(kubectl, "rollout-fleet:rollout-fleet-operator", request_)


def test_in_one_namespace_it_needs_no_cluster_rights_and_uninstalling_keeps_fleets(
    admin, installation, tmp_path
):
    values = (
        "singleNamespace=true",
        "crds.install=false",
        "trainer.fleets={policy}",
        "trainer.serviceAccounts[0].namespace=team",
        "trainer.serviceAccounts[0].name=trainer",
    )
    installation.operator.kill()
    try:
        with Installation(admin, "team", tmp_path, *values) as team:
            assert not admin.list("clusterroles,clusterrolebindings", "app.kubernetes.io/instance=team")
            assert may(team.kubectl, "team:trainer", "get secrets/policy-token")
            assert not may(team.kubectl, "team:trainer", "get secrets/other-token")
            team.kubectl.apply(fleet_manifest())
            eventually(lambda: team.kubectl.get("pod", "policy-0"))
            assert "Traceback" not in team.operator.log.read_text()
            team.helm("uninstall", "team")
        installation.helm("uninstall", installation.name)

        assert team.kubectl.get("rr", "policy")
        team.kubectl("delete", "namespace", "team", "--timeout=90s")
    finally:
        installation.__enter__()
