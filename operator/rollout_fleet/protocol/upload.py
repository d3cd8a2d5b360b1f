"""The messages of an upload, by which a publisher sends a version to a fleet that has no weight store."""

from msgspec import Struct

from rollout_fleet.api.version import WeightVersion

FIT_PATH = "/fleet/fit"
"""Where a publisher asks whether a version would be taken, before it claims an epoch."""
PIECE_BYTES = 8 * 2**20
"""The most bytes of a file that one request carries."""
REPLICA_GONE = 410
"""The status that tells a publisher to begin again, because the replica with its upload has been lost."""


class UploadRequest(Struct, frozen=True):
    """A publisher's request to begin an upload."""

    version: WeightVersion
    base: str | None = None
    """The digest that the publisher would like to send a delta from."""
    near: str | None = None
    """The address of the publisher's pod, if a replica runs in it too."""


class UploadSlot(Struct, frozen=True):
    """The answer to an `UploadRequest`: which replica takes the upload."""

    has_base: bool
    """Whether that replica holds the base, and so can take a delta."""
    replica: str = ""
    """The gateway fills this in. The publisher names it in every piece, so that all reach one replica."""
    host: str = ""
    """That replica's address, which the gateway also fills in."""
