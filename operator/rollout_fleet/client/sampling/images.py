"""Turns an image, as a dataset holds it, into a part of a chat message."""

import base64
import io
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

_URL_SCHEMES = ("data:", "http://", "https://", "file://")
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def image_part(image: Any) -> dict[str, Any]:
    """Returns the part for a PIL image, a file's bytes or path, a URL, or a dict with one of those."""
    return {"type": "image_url", "image_url": {"url": _url_of(image)}}


def _url_of(image: Any) -> str:
    if isinstance(image, Mapping):
        held = (image[key] for key in ("bytes", "image", "url", "path") if image.get(key) is not None)
        return _url_of(next(held, None))
    if isinstance(image, str) and image.startswith(_URL_SCHEMES):
        return image
    # vLLM tells an image's format from its bytes, whatever the URL calls it.
    return "data:image/png;base64," + base64.b64encode(_bytes_of(image)).decode()


def _bytes_of(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | PathLike):
        try:
            return Path(image).read_bytes()
        except OSError as error:
            raise ValueError(f"The image {str(image)!r:.200} cannot be read: {error.strerror}.") from None
    if hasattr(image, "save") and hasattr(image, "mode"):
        lossless = image if image.mode in _PNG_MODES else image.convert("RGB")
        file = io.BytesIO()
        lossless.save(file, "PNG", compress_level=1)
        return file.getvalue()
    raise ValueError(
        f"An image must be a PIL image, a file's bytes or path, or a URL, not a {type(image).__name__}."
    )
