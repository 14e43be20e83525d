"""Keeps the mirror in step with the API server."""

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Any

from lightkube.resources.core_v1 import Namespace, Node, Pod

from dualplane.extender.api import Kubernetes
from dualplane.extender.facts import namespace_facts, node_facts, pod_facts
from dualplane.extender.waiting_room import WaitingRoom
from dualplane.runtime.service.base import Spawn
from dualplane.runtime.service.timing import now_s
from dualplane.schemas.errors import DualplaneError

log = logging.getLogger(__name__)

_PAUSE_S = 1.0


class Watcher:
    def __init__(self, kubernetes: Kubernetes, room: WaitingRoom) -> None:
        self._kubernetes = kubernetes
        self._room = room
        self._outages: dict[type, str] = dict.fromkeys((Pod, Node, Namespace), "it is reading the cluster's state")

    @property
    def outage(self) -> str | None:
        """Why the mirror cannot be trusted."""
        return next(iter(self._outages.values()), None)

    def start(self, spawn: Spawn) -> None:
        mirror = self._room.mirror
        spawn(self._follow(Pod, pod_facts, mirror.pods))
        spawn(self._follow(Node, node_facts, mirror.nodes))
        spawn(self._follow(Namespace, namespace_facts, mirror.namespaces))

    async def _follow(self, kind: type, read: Callable[[Any], Any], copies: dict[str, Any]) -> None:
        """The first of an object's facts is its key."""

        def listed(began_s: float, objects: list[Any]) -> None:
            copies.clear()
            copies.update((facts[0], facts) for facts in map(read, objects))
            self._outages.pop(kind, None)
            self._room.note_change()
            if kind is Pod:
                self._room.note_all_pods(began_s)

        def changed(each: Any, gone: bool) -> None:
            facts = read(each)
            if gone:
                copies.pop(facts[0], None)
            elif copies.get(facts[0]) == facts:
                return
            else:
                copies[facts[0]] = facts
            self._room.note_change()
            if kind is Pod:
                self._room.note_pod(facts.uid)

        while True:
            try:
                await self._kubernetes.follow(kind, functools.partial(listed, now_s()), changed)
            except DualplaneError as error:
                if self._outages.get(kind) != str(error):
                    log.warning("%s", error)
                self._outages[kind] = str(error)
            await asyncio.sleep(_PAUSE_S)
