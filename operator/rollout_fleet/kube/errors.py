"""How a call to Kubernetes fails."""


class KubeError(Exception):
    """`status` is the API server's HTTP status, or 0 if it gave no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500
