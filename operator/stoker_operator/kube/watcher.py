"""Feeds the cache: kopf's watches for speed, and a listing now and then for truth."""

import asyncio
import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import kopf

from stoker_api.base import GROUP, VERSION
from stoker_api.jobs import KINDS
from stoker_operator.kube import labels
from stoker_operator.kube.api import Api, collection, jobs_path
from stoker_operator.kube.cache import POD, Cache

log = logging.getLogger(__name__)

_LISTING_SECONDS = 60
_DEAD_SECONDS = 30


class ClusterWatcher:
    def __init__(self, api: Api, cache: Cache, namespaces: list[str]) -> None:
        self._api = api
        self._cache = cache
        self._namespaces = namespaces
        # For each watch: since when it has been silent about changes that a listing showed.
        self._behind: dict[tuple[str, str | None], float] = {}
        self._relisted = asyncio.Event()

    @property
    def is_dead(self) -> bool:
        return any(time.monotonic() - since > _DEAD_SECONDS for since in self._behind.values())

    async def run(self, synced: Callable[[], None]) -> None:
        await self._list_all()
        # kopf begins with a listing of its own, so a watch that never connects is soon noticed.
        synced()
        listings = asyncio.create_task(self._keep_listing())
        try:
            await kopf.operator(
                registry=self._registry(),
                settings=_kopf_settings(),
                standalone=True,
                clusterwide=not self._namespaces,
                namespaces=self._namespaces,
            )
        finally:
            listings.cancel()

    def _registry(self) -> kopf.OperatorRegistry:
        """Event handlers alone, for which kopf writes nothing to the objects."""
        registry = kopf.OperatorRegistry()

        @kopf.on.login(registry=registry)
        async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
            if "KUBERNETES_SERVICE_HOST" not in os.environ:
                return kopf.login_with_kubeconfig(**arguments)
            # kopf would use a name, which needs DNS and which not every certificate carries.
            info = kopf.login_with_service_account(**arguments)
            return info and dataclasses.replace(info, server=self._api.server)

        async def on_event(**given: Any) -> None:
            self._take(given["param"], given["event"]["type"], given["event"]["object"])

        kopf.on.event("", "v1", "pods", id=POD, param=POD, registry=registry)(on_event)
        for name, kind in KINDS.items():
            kopf.on.event(GROUP, VERSION, kind.plural, id=name, param=name, registry=registry)(
                on_event
            )
        return registry

    def _take(self, kind: str, change: str | None, body: Any) -> None:
        self._behind.pop((kind, body["metadata"]["namespace"] if self._namespaces else None), None)
        if change == "DELETED":
            self._cache.delete(kind, body)
        else:
            self._cache.put(kind, body)
        if change is None:  # kopf has listed afresh, and will not say what went meanwhile
            self._relisted.set()

    async def _keep_listing(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), _LISTING_SECONDS)
            await asyncio.sleep(2)
            self._relisted.clear()
            await self._list_all()

    async def _list_all(self) -> None:
        namespaces: list[str | None] = [*self._namespaces] or [None]
        for kind, namespace in itertools.product([*KINDS, POD], namespaces):
            while True:
                try:
                    await self._list(kind, namespace)
                    break
                except OSError as error:
                    log.warning(
                        "Cannot list %ss in %s: %r", kind, namespace or "the cluster", error
                    )
                    await asyncio.sleep(2)

    async def _list(self, kind: str, namespace: str | None) -> None:
        path = collection("v1", "pods", namespace) if kind == POD else jobs_path(kind, namespace)
        uids, version = set(), 0
        async for page in self._api.pages(path, labels.SELECTOR if kind == POD else ""):
            version = int(page["metadata"]["resourceVersion"])
            for body in page["items"]:
                uids.add(body["metadata"]["uid"])
                if self._cache.put(kind, body):
                    self._behind.setdefault((kind, namespace), time.monotonic())
        self._cache.drop_ghosts(kind, namespace, uids, version)


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """kopf copies each event's object twice, to find changes for handlers that we do not have."""

    def build(self, **_: Any) -> Any:
        return {}


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.scanning.disabled = True  # it would need to list CRDs and namespaces cluster-wide
    settings.watching.label_selectors["", "pods"] = labels.SELECTOR
    settings.watching.server_timeout = 600
    settings.watching.client_timeout = 630
    settings.watching.connect_timeout = 10
    settings.networking.error_backoffs = itertools.repeat(1)  # outlast any outage
    settings.process.ultimate_exiting_timeout = 10
    return settings
