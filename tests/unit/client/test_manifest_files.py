"""The files that `Fleet.ensure` reads. The control plane's tier holds its reading against kubectl's own."""

import json

import pytest
import yaml

from rollout_fleet.client.connection.manifest_file import load_manifests
from tests.support.kubectl import fleet_manifest

FLEET = fleet_manifest(engine={"revision": "2026-01-31"})
TEXT = yaml.safe_dump(FLEET).replace("'", "")
OTHER = fleet_manifest("evaluation")
SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "store"}}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.fixture
def load(tmp_path):
    def load(saved, **options):
        (tmp_path / "fleet.yaml").write_bytes(saved if isinstance(saved, bytes) else saved.encode())
        return load_manifests(tmp_path / "fleet.yaml", **options)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(TEXT, id="clean"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-8-sig"), id="Notepad"),
        pytest.param(TEXT.encode("utf-16"), id="PowerShell"),
        pytest.param(TEXT.replace("\n", "\t\n"), id="tabs at the ends of lines"),
        pytest.param(TEXT.replace("\n", "\t# why\n"), id="tabs before comments"),
        pytest.param(f"---\n# Source: chart\n---\n{TEXT}---\n", id="empty documents"),
        pytest.param(json.dumps(FLEET, indent="\t"), id="JSON with tabs"),
        pytest.param(yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [FLEET]}), id="a List"),
    ],
)
def test_a_manifest_as_people_save_it(load, saved):
    assert load(saved) == (FLEET, [])


@pytest.mark.parametrize("escaped", [True, False])
def test_json_with_an_emoji_is_read_as_python_wrote_it(load, escaped):
    fleet = fleet_manifest(engine={"env": [{"name": "GREETING", "value": "Gr\u00fc\u00df dich \U0001f600"}]})

    assert load(json.dumps(fleet, ensure_ascii=escaped)) == (fleet, [])


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
def test_a_number_with_an_exponent_is_a_number(load, dump):
    saved = dump(fleet_manifest(engine={"gpuMemoryUtilization": 0.9, "maxModelLen": 4000}))

    fleet, _ = load(saved.replace("0.9", "9e-1").replace("4000", "4e3"))

    assert json.dumps(fleet["spec"]["engine"]) == '{"gpuMemoryUtilization": 0.9, "maxModelLen": 4000}'


def test_a_name_picks_one_of_several_fleets_and_no_document_is_left_out(load):
    assert load(yaml.safe_dump_all([SECRET, FLEET, OTHER]), name="evaluation") == (OTHER, [SECRET, FLEET])


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "holds nothing"),
        (yaml.safe_dump(SECRET), "holds a Secret"),
        (yaml.safe_dump_all([FLEET, OTHER]), "fleets policy, evaluation. Give one of them as name="),
        (f"{TEXT}---\nreplicas: 2", "has no kind"),
        (f"{TEXT}---\nkind: Secret\nmetadata: {{name: store}}", "Secret that needs apiVersion"),
        ("kind: RolloutReplica", "metadata.name"),
        ("a: [", "not valid YAML"),
        pytest.param("[" * 200_000, "not valid YAML", id="deep"),
        pytest.param(BOMB, "aliases", id="aliases"),
        ("&loop {items: [*loop]}", "aliases"),
    ],
)
def test_a_bad_manifest_file_is_refused_by_its_cause(load, saved, cause):
    with pytest.raises(ValueError, match=cause):
        load(saved)
