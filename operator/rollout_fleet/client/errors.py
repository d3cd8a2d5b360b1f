"""The errors that a trainer may want to tell apart."""


class FleetError(Exception):
    """The base of all errors that come from a fleet or its cluster."""


class Unavailable(FleetError):
    """The fleet is paused, has no replica in rotation, or cannot be reached. A later try may work."""


class Paused(Unavailable):
    """The fleet refuses requests until it is resumed."""


class ReplicaGone(FleetError):
    """The replica that was taking an upload was lost, so the upload must begin again."""


class SyncFailed(FleetError):
    """A version was not served. The fleet stays where it was, and a later version can still land."""


class SyncDeleted(FleetError):
    """A WeightSync was deleted before its end was seen. Its version may or may not be served."""


class Fenced(FleetError):
    """The run is over: another trainer or a rollback has claimed a later epoch, or the fleet was deleted."""


class ConnectionClosed(FleetError):
    """The call needs a connection that the trainer has already closed."""

    def __init__(self, message: str = "The connection to the fleet was closed.") -> None:
        super().__init__(message)
