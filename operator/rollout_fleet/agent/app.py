"""Puts an agent together."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from pathlib import Path

from aiohttp import web

from rollout_fleet.agent.engine.vllm.driver import VllmEngine
from rollout_fleet.agent.multinode.follower_copier import FollowerCopier
from rollout_fleet.agent.proxy.monitoring_routes import MonitoringRoutes
from rollout_fleet.agent.proxy.routes import AgentRoutes
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.sources.direct_routes import DirectRoutes
from rollout_fleet.agent.sources.upload_routes import UploadRoutes
from rollout_fleet.agent.staging.area import StagingArea
from rollout_fleet.agent.staging.peer_routes import PeerRoutes
from rollout_fleet.agent.staging.stager import Stager
from rollout_fleet.agent.supervisor import Supervisor
from rollout_fleet.runtime.logs import describe_task
from rollout_fleet.runtime.network import open_session
from rollout_fleet.runtime.process import essential_task


def build_agent(
    *,
    engine_url: str,
    ranks: int,
    stage: Path,
    store: str | None,
    token: str,
    followers: Sequence[str] = (),
    name: str = "",
) -> web.Application:
    replica = Replica(stage / "state.json")
    replica.state.has_followers = bool(followers)
    replica.state.name = name
    area = StagingArea(stage, store, token)

    async def run_loops(_: web.Application) -> AsyncIterator[None]:
        describe_task(lambda: {"version": replica.state.proven and replica.state.proven.version})
        async with (
            open_session() as session,
            essential_task(replica.end_timed_pauses()),
            essential_task(Stager(replica, area).run()),
            essential_task(
                Supervisor(replica, partial(VllmEngine.connect, session, engine_url, ranks)).run()
            ),
            essential_task(FollowerCopier(replica, session, followers, token).run()),
        ):
            yield

    app = AgentRoutes(replica, token).build_app()
    MonitoringRoutes(replica).add_to(app)
    UploadRoutes(replica, area.uploads).add_to(app)
    PeerRoutes(replica, area).add_to(app)
    DirectRoutes(replica).add_to(app)
    app.cleanup_ctx.append(run_loops)
    return app
