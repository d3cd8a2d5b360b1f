"""The errors that a trainer may want to tell apart."""


class FleetError(Exception):
    """The base of all errors that come from a fleet or its cluster."""


class Unavailable(FleetError):
    """The fleet is paused, has no replica in rotation, or cannot be reached. A later try may work."""


class Paused(Unavailable):
    """The fleet refuses requests until it is resumed."""


class ReplicaGone(FleetError):
    """The replica that was taking an upload was lost, so the upload begins again."""


class SyncFailed(FleetError):
    """A version was not served. The fleet stays where it was, and a later version can still land."""


class Fenced(FleetError):
    """Another trainer or a rollback has claimed a later epoch, so this run can publish no more."""
