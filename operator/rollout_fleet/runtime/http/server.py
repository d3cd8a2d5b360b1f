"""How the fleet's HTTP servers read a request's body and key, and how they answer with an error."""

import base64
import hmac
from typing import TypeVar

import msgspec
from aiohttp import web

from rollout_fleet.protocol.http import MAX_REQUEST_BYTES, REFUSAL_HEADER, BadRequest

T = TypeVar("T")


def build_server(max_request_bytes: int = MAX_REQUEST_BYTES) -> web.Application:
    """It inflates no body. aiohttp would do so even while it discards one that was refused."""
    return web.Application(client_max_size=max_request_bytes, handler_args={"auto_decompress": False})


async def read_body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read() or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body does not suit {request.path}: {error}.") from error


def presented_key(request: web.Request) -> bytes:
    """Returns the request's key, or nothing. A client that has it in its URL sends it as Basic."""
    scheme, _, given = request.headers.get("Authorization", "").encode(errors="replace").partition(b" ")
    if scheme.lower() == b"basic":
        try:
            return base64.b64decode(given, validate=True).partition(b":")[2]
        except ValueError:
            return b""
    return given if scheme.lower() == b"bearer" else b""


def has_token(request: web.Request, token: str) -> bool:
    return bool(token) and hmac.compare_digest(presented_key(request), token.encode())


def _error_body(status: int, kind: str, message: str) -> bytes:
    return msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": status}})


def error_response(status: int, kind: str, message: str) -> web.Response:
    """An error in the shape that vLLM and the OpenAI clients use."""
    return web.Response(
        status=status, body=_error_body(status, kind, message), content_type="application/json"
    )


def json_response(value: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), content_type="application/json")


def unauthorized() -> web.Response:
    message = (
        "This route needs the fleet's token, from the Secret <fleet>-token: as 'Authorization: Bearer TOKEN'."
    )
    return error_response(401, "Unauthorized", message)


def refusal(kind: str, message: str) -> web.Response:
    response = error_response(503, "ServiceUnavailableError", message)
    response.headers.update({REFUSAL_HEADER: kind, "Retry-After": "1"})
    return response


def error_event(message: str, status: int = 502, kind: str = "ReplicaLost") -> bytes:
    """Ends a stream that cannot go on, so that it never looks finished."""
    return b"data: " + _error_body(status, kind, message) + b"\n\n"
