"""The operator's connections to all agents of one fleet."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence

import aiohttp

from rollout_fleet.controller.agents.connection import AgentConnection
from rollout_fleet.controller.plan.views import PodGroup, ReplicaView
from rollout_fleet.protocol.replica import AgentSpec


class AgentConnections:
    """Keeps one connection to the leader of each replica, under the uid of its pod.

    Permissions to swap are not saved. An agent that is older than its connection, as after a restart of the
    operator, may therefore have one for any sync that was open when the connection was made. Its view says so
    until the agent has accepted a push from the new connection.
    """

    def __init__(self, session: aiohttp.ClientSession, wake: Callable[[], None]) -> None:
        self._session = session
        self._wake = wake
        self._connections: dict[str, AgentConnection] = {}
        self._unknown_permissions: dict[str, frozenset[str]] = {}
        self._has_observed = False

    async def observe(
        self, groups: Sequence[PodGroup], token: str, open_sync_ids: Collection[str] = ()
    ) -> list[ReplicaView]:
        """Connects to any new agents, and returns a view of each replica, ordered by name."""
        urls = {group[0].uid: url for group in groups if (url := group[0].agent_url)}
        disconnected = self._close_outdated(urls, token)
        older_than_connection = disconnected if self._has_observed else list(urls)
        unknown = self._unknown_permissions | dict.fromkeys(older_than_connection, frozenset(open_sync_ids))

        await self._connect(groups, token)

        by_name = sorted(groups, key=lambda group: group[0].name)
        views = [self._view(group, unknown.get(group[0].uid, frozenset())) for group in by_name]
        self._unknown_permissions = {
            view.pod.uid: view.unknown_permissions for view in views if view.unknown_permissions
        }
        self._has_observed = True
        return views

    def push(self, specs: Mapping[str, AgentSpec]) -> None:
        """Has each agent sent the spec under its pod's uid, in the background."""
        for uid, connection in self._connections.items():
            connection.push(specs[uid])

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()
        self._connections.clear()

    def _close_outdated(self, urls: Mapping[str, str], token: str) -> list[str]:
        """Closes the connections whose pod is gone, or whose URL or token has changed. Returns their uids."""
        outdated = [
            uid
            for uid, connection in self._connections.items()
            if connection.url != urls.get(uid) or connection.token != token
        ]
        for uid in outdated:
            self._connections.pop(uid).close()
        return outdated

    async def _connect(self, groups: Sequence[PodGroup], token: str) -> None:
        """Opens the missing connections, and waits briefly for ready pods, so that no plan is made blind."""
        expected = []
        for group in groups:
            leader = group[0]
            if leader.agent_url and leader.uid not in self._connections:
                connection = AgentConnection(self._session, leader.agent_url, token, self._wake)
                self._connections[leader.uid] = connection
                if leader.ready:
                    expected.append(connection)
        await asyncio.gather(*(connection.await_first_status() for connection in expected))

    def _view(self, group: PodGroup, unknown_permissions: frozenset[str]) -> ReplicaView:
        if connection := self._connections.get(group[0].uid):
            return connection.view(group, unknown_permissions)
        return ReplicaView(group[0], followers=group[1:], unknown_permissions=unknown_permissions)
