"""The kinds of object that Rollout Fleet reads or writes."""

from dataclasses import dataclass
from urllib.parse import quote

from rollout_fleet.api.meta import API_VERSION


@dataclass(frozen=True)
class Kind:
    api_version: str
    name: str

    @property
    def plural(self) -> str:
        return f"{self.name.lower()}s"

    def path(self, namespace: str, *segments: str) -> str:
        root = "apis" if "/" in self.api_version else "api"
        rest = "/".join(quote(part, safe="") for part in (namespace, self.plural, *segments))
        return f"/{root}/{self.api_version}/namespaces/{rest}"

    def type_meta(self) -> dict[str, str]:
        return {"apiVersion": self.api_version, "kind": self.name}


ROLLOUT_REPLICA = Kind(API_VERSION, "RolloutReplica")
WEIGHT_SYNC = Kind(API_VERSION, "WeightSync")
CONFIG_MAP = Kind("v1", "ConfigMap")
EVENT = Kind("v1", "Event")
POD = Kind("v1", "Pod")
SECRET = Kind("v1", "Secret")
SERVICE = Kind("v1", "Service")
DEPLOYMENT = Kind("apps/v1", "Deployment")
STATEFUL_SET = Kind("apps/v1", "StatefulSet")
DISRUPTION_BUDGET = Kind("policy/v1", "PodDisruptionBudget")
CLAIM_TEMPLATE = Kind("resource.k8s.io/v1", "ResourceClaimTemplate")
