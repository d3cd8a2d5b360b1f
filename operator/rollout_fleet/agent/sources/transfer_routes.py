"""The routes by which weights come from a publisher and go to peers. All need the fleet's token."""

from aiohttp import web

from rollout_fleet.agent.proxy.gate import Refused
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.sources import peers
from rollout_fleet.agent.sources.peers import Offer, OfferRequest
from rollout_fleet.agent.staging.area import StagingArea
from rollout_fleet.agent.staging.overlay import tensor_specs_of
from rollout_fleet.api.uris import upload_uri
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol import http
from rollout_fleet.protocol.engine import Layout
from rollout_fleet.protocol.http import BadRequest
from rollout_fleet.protocol.upload import FIT_PATH, REPLICA_GONE, UploadRequest, UploadSlot
from rollout_fleet.runtime import threads
from rollout_fleet.runtime.http.server import error_response, json_response, read_body
from rollout_fleet.tensors.experts import fused_name
from rollout_fleet.weights.checks.verdict import VersionOutline, judge
from rollout_fleet.weights.format.blocks import BLOCK_BYTES

_HASH = "[0-9a-f]{32}"
_SIZE = "[0-9]{1,32}"


class TransferRoutes:
    def __init__(self, replica: Replica, area: StagingArea) -> None:
        self._replica = replica
        self._state = replica.state
        self._area = area
        self._state.uploads = tuple(map(upload_uri, area.uploads.versions()))

    def add_to(self, app: web.Application) -> None:
        app.add_routes(
            [
                web.get(http.DTYPES_PATH, self._dtypes),
                web.post(FIT_PATH, self._judge),
                web.post(http.UPLOAD_PATH, self._begin_upload),
                web.post(http.UPLOAD_PIECE_PATH, self._take_upload),
                web.post(peers.OFFER_PATH, self._offer),
                web.get(f"{peers.PIECE_PATH}/{{hash:{_HASH}}}", self._give_piece),
                web.get(
                    f"{peers.COPY_PATH}/{{digest:{_HASH}}}/{{start:{_SIZE}}}/{{size:{_SIZE}}}",
                    self._give_block,
                ),
            ]
        )

    async def _dtypes(self, _: web.Request) -> web.Response:
        dtypes = self._layout().dtypes
        return json_response({fused_name(name): dtype for name, dtype in dtypes.items()} | dtypes)

    async def _judge(self, request: web.Request) -> web.Response:
        version = await read_body(request, VersionOutline)
        return json_response(await threads.run(judge, version, self._layout()))

    def _layout(self) -> Layout:
        if self._state.layout is None:
            raise Refused(http.UNAVAILABLE, "This replica's engine has not started.")
        return self._state.layout

    async def _begin_upload(self, request: web.Request) -> web.Response:
        upload = await read_body(request, UploadRequest)
        if min(upload.version.epoch, upload.version.version) < 0:
            raise BadRequest(f"There is no version {upload.version}.")
        await threads.run(self._area.uploads.begin, upload.version)
        self._state.uploads = tuple(map(upload_uri, await threads.run(self._area.uploads.versions)))
        self._replica.changed()
        # Any other copy than the goal's may be gone by the time that the upload is staged.
        goal = self._state.staged.get(self._state.goal.id)
        return json_response(UploadSlot(has_base=goal is not None and goal.digest == upload.base))

    async def _take_upload(self, request: web.Request) -> web.Response:
        query, data = request.query, await request.read()
        try:
            version = WeightVersion(int(query["epoch"]), int(query["version"]))
            await threads.run(self._area.uploads.write, version, query["file"], int(query["offset"]), data)
        except (KeyError, ValueError) as error:
            raise BadRequest(f"A piece needs an epoch, a version, a file and an offset: {error}") from error
        except FileNotFoundError:
            return error_response(REPLICA_GONE, "ReplicaLost", "This replica has no such upload.")
        except OSError as error:
            return error_response(507, "StorageError", f"The replica cannot save the upload: {error}")
        return json_response({})

    async def _offer(self, request: web.Request) -> web.Response:
        wish = await read_body(request, OfferRequest)
        await self._replica.changes.until(
            lambda: self._offer_for(wish) or self._is_hopeless(wish), peers.HOLD_SECONDS
        )
        if offer := self._offer_for(wish):
            return json_response(offer)
        if self._is_hopeless(wish):
            return web.Response(status=404, text="it is not getting that version")
        return json_response(Offer(self._area.job.progress if self._area.job else ""))

    def _offer_for(self, wish: OfferRequest) -> Offer | None:
        """Deltas are passed on once their pieces are verified, and a full copy once all of it is."""
        job = self._area.job
        source = self._state.staged.get(wish.update_id) or (
            job if job and job.update.id == wish.update_id else None
        )
        digest = source.digest if source else None
        if source is None or digest is None:
            return None
        if (deltas := self._area.delta_cache.chain(digest, wish.held)) is not None:
            return Offer("", digest, source.probe, deltas)
        copy = self._area.copies.lease(digest)
        return Offer("", digest, source.probe, tensor_specs=tensor_specs_of(copy)) if copy else None

    def _is_hopeless(self, wish: OfferRequest) -> bool:
        return wish.update_id in self._state.failures or self._state.goal.version > wish.version

    async def _give_piece(self, request: web.Request) -> web.FileResponse:
        return web.FileResponse(self._area.delta_cache.folder / request.match_info["hash"])

    async def _give_block(self, request: web.Request) -> web.Response:
        copy = self._area.copies.lease(request.match_info["digest"])
        start, size = int(request.match_info["start"]), min(int(request.match_info["size"]), BLOCK_BYTES)
        if copy is None:
            return web.Response(status=404, text="it has moved on from that version")
        return web.Response(body=await threads.run(lambda: copy.read(start, start + size).tobytes()))
