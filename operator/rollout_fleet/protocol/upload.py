"""What a publisher and an agent say to each other."""

from msgspec import Struct

from rollout_fleet.api.version import WeightVersion

FIT_PATH = "/fleet/fit"
"""Where a publisher asks whether a version would be taken, before it claims an epoch."""
PIECE_BYTES = 8 * 2**20
"""The most of a file that goes in one request."""
REPLICA_GONE = 410


class UploadRequest(Struct, frozen=True):
    version: WeightVersion
    base: str | None = None
    """The digest that the publisher would like to send a delta from."""
    near: str | None = None
    """The address of the publisher's pod, if a replica runs in it too."""


class UploadSlot(Struct, frozen=True):
    has_base: bool
    replica: str = ""
    """Added by the gateway, and named in each piece so that all reach one replica."""
    host: str = ""
    """That replica's address, also from the gateway."""
