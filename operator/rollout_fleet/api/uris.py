"""The URIs of weights. What follows the scheme is a path as written: nothing in it is percent-decoded."""

from functools import lru_cache
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field

from rollout_fleet.api.version import WeightVersion

BUCKET_SCHEMES = ("s3", "gs", "az")
UPLOAD_SCHEME = "upload"
"""Of a version that was sent through the gateway, and that only the replicas hold."""
TRANSFER_SCHEME = "transfer"
"""Of a version that went straight to the engines, so that no file holds it. The path names their group."""

Uri = Annotated[str, Field(max_length=1024)]


def uri_rules(*other_schemes: str) -> tuple[tuple[str, str], ...]:
    buckets = "|".join(BUCKET_SCHEMES)
    return (
        (
            f"self.matches('^(({'|'.join(('file', *other_schemes))}):///|({buckets})://[A-Za-z0-9._-]+(/|$))')",
            "Give a bucket, as in s3://bucket/run-7 (or gs, or az), or file:// and an absolute path, as in "
            "file:///weights.",
        ),
        ("!self.matches('/[.][.](/|$)')", "Write the path without '..'."),
        ("!self.matches('[[:cntrl:]]')", "Remove the line break or other control character from the URI."),
    )


def scheme_of(uri: str) -> str:
    return uri.partition("://")[0]


def uri_path(uri: str) -> PurePosixPath:
    """A bucket's name is the first part."""
    return PurePosixPath("/", uri.partition("://")[2].lstrip("/"))


@lru_cache
def parts_inside(store: str, uri: str) -> tuple[str, ...] | None:
    """The names that lead from the store to `uri`, or None if it lies outside."""
    if scheme_of(uri) != scheme_of(store) or not uri_path(uri).is_relative_to(uri_path(store)):
        return None
    return uri_path(uri).relative_to(uri_path(store)).parts


def upload_uri(version: WeightVersion) -> str:
    return f"{UPLOAD_SCHEME}:///{version.epoch}-{version.version}"
