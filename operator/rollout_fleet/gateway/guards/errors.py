"""Turns the errors that the gateway's routes raise into responses in OpenAI's shape."""

from aiohttp import web
from aiohttp.typedefs import Handler

from rollout_fleet.gateway.bridge_client import BridgeRefusal
from rollout_fleet.protocol import direct, http
from rollout_fleet.runtime.http.server import error_response


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except http.BadRequest as error:
        return error_response(400, "BadRequestError", str(error))
    except direct.BrokenOff as error:
        return error_response(direct.BROKEN_OFF, "TransferFailed", str(error))
    except BridgeRefusal as error:
        return error_response(error.status, "FleetError", str(error))
    except web.HTTPRequestEntityTooLarge:
        message = f"The request is larger than {http.MAX_REQUEST_BYTES // 2**20} MiB."
        return error_response(413, "RequestTooLarge", message)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        message = f"The gateway has no route {request.method} {request.path[:200]}."
        return error_response(error.status, "NotFoundError", message)
