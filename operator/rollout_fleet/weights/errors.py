"""What can be wrong with a checkpoint."""


class BadWeights(ValueError):
    """The weights cannot be served. The message names the file or tensor at fault."""


class IncompleteWeights(BadWeights):
    """Files are missing or short, as they also are while a writer is still at work."""
