"""The HTTP conventions that the client, the gateway and the agent share."""

import base64
import hmac
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

from rollout_fleet.protocol.engine import RequestDefaults

T = TypeVar("T")

COMPLETIONS_PATH = "/v1/completions"
CHAT_PATH = "/v1/chat/completions"
TOKENS_PATH = "/inference/v1/generate"
GENERATION_PATHS = (COMPLETIONS_PATH, CHAT_PATH, TOKENS_PATH)
TOKENIZE_PATH = "/tokenize"
DETOKENIZE_PATH = "/detokenize"
MODELS_PATH = "/v1/models"
LOOKUP_ROUTES = (
    *(("GET", path) for path in (MODELS_PATH, "/version", "/openapi.json")),
    *(("POST", path) for path in (TOKENIZE_PATH, DETOKENIZE_PATH)),
)
SERVER_INFO_PATH = "/server_info"
DTYPES_PATH = "/fleet/dtypes"
UPLOAD_PATH = "/fleet/upload"
UPLOAD_PIECE_PATH = "/fleet/upload/piece"
SLOTS_PATH = "/fleet/slots"
HEALTH_PATH = "/health"
LIVE_PATH = "/fleet/live"
"""The kubelet probes a gateway here, and that passes whatever the state of the engines."""
END_SESSION_PATH = "/finish_session"
METRICS_PATH = "/metrics"
ABORT_PATH = "/abort_requests"
RESET_CACHE_PATH = "/reset_prefix_cache"

TOKEN_VARIABLE = "ROLLOUT_FLEET_TOKEN"
MAX_REQUEST_BYTES = 32 * 2**20
EVENT_STREAM = "text/event-stream"

MIN_VERSION_HEADER = "X-Min-Weight-Version"
"""`[EPOCH:]N`: the request waits for a replica that serves this version or a later one."""
EXACT_VERSION_HEADER = "X-Weight-Version"
"""`[EPOCH:]N`: every token comes from this version, or the request fails with `VERSION_GONE`."""
VERSION_GONE = 409
SESSION_HEADER = "X-Session-ID"
"""Requests with the same value go to one replica, for its cache, while it has a free slot."""
CONTINUATION_HEADER = "X-Continuation"
"""`off`: an answer never has tokens from two replicas."""
IF_FREE_HEADER = "X-Fleet-If-Free"
"""From a gateway, which cannot see the others' requests: an agent with no free slot refuses with `FULL`."""

REFUSAL_HEADER = "X-Fleet-Refusal"
PAUSED = "paused"
FULL = "full"
UNAVAILABLE = "unavailable"
"""The caller has seen nothing of the answer, so the request is safe to send elsewhere."""
REPLICA_LOST = "The replica was lost before the answer was complete."


_Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class BadRequest(ValueError):
    """The message tells the caller what to change."""


class Capacity(msgspec.Struct, frozen=True):
    """The answer at `SLOTS_PATH`."""

    slots: int
    """How many sequences the replicas in rotation decode at once."""
    paused: bool = False
    request_defaults: RequestDefaults = RequestDefaults()
    """A client needs these to continue a sample that was aborted."""


class Withheld(msgspec.Struct, frozen=True):
    """The query at `SLOTS_PATH`: the sequences that one stream would ask for, but for these two reasons."""

    stream: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{1,32}\Z")]
    slots: _Count
    staleness: _Count


def backlog_for(slots: int) -> int:
    """How many requests wait inside a full engine, so that a freed slot is filled at its very next step."""
    return slots // 8 + 1


def build_server(max_request_bytes: int = MAX_REQUEST_BYTES) -> web.Application:
    """It inflates no body. aiohttp would do so even while it discards one that was refused."""
    return web.Application(client_max_size=max_request_bytes, handler_args={"auto_decompress": False})


def read_fields(body: bytes) -> dict[str, msgspec.Raw]:
    try:
        return msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body must be one JSON object: {error}.") from error


async def read_body(request: web.Request, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await request.read() or b"{}", type=kind)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body does not suit {request.path}: {error}.") from error


def message_of(error: bytes) -> str:
    try:
        return str(msgspec.json.decode(error)["error"]["message"])
    except (ValueError, RecursionError, KeyError, TypeError):
        return error[:300].decode(errors="replace")


def bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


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
