"""The error that every call to Kubernetes raises."""

_APPLY_SCHEMA_ERROR = "failed to create typed patch"


class KubeError(Exception):
    """A call to Kubernetes has failed. `status` is the API server's HTTP status, or 0 if it gave none."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        """Whether the same call may succeed later."""
        return self.status in (0, 429) or self.status >= 500

    @property
    def is_invalid(self) -> bool:
        """Whether the API server finds fault with the object that it was sent.

        Server-side apply answers an unknown or mistyped field with a 500, which only its message tells apart.
        """
        return self.status in (400, 422) or _APPLY_SCHEMA_ERROR in str(self)

    @property
    def is_forbidden(self) -> bool:
        """Whether RBAC, a quota or an admission rule refuses the call."""
        return self.status == 403

    @property
    def is_gone_or_changed(self) -> bool:
        """Whether the object no longer exists, or no longer has the uid or version that the call names."""
        return self.status in (404, 409)
