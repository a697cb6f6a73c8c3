"""Leader election on a Lease. Expiry is judged on our own clock, so clocks need not agree."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime

from stoker_operator.kube.api import Api, ApiError, Object, collection

log = logging.getLogger(__name__)

DURATION_SECONDS = 15
_RETRY_SECONDS = 2
_GIVE_UP_SECONDS = 10  # well before a rival may take over


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, holder: str) -> None:
        self._api = api
        self._collection = collection("coordination.k8s.io/v1", "leases", namespace)
        self._name = name
        self._holder = holder
        self._seen: Object = {}
        self._seen_since = 0.0
        self._renewed = 0.0

    async def acquire(self) -> None:
        while not await self._try():
            await asyncio.sleep(_RETRY_SECONDS)

    async def hold(self) -> None:
        """Returns when the Lease may be lost."""
        with suppress(TimeoutError):
            while self._seen.get("holderIdentity") == self._holder:
                async with asyncio.timeout(self._renewed + _GIVE_UP_SECONDS - time.monotonic()):
                    await asyncio.sleep(_RETRY_SECONDS)
                    await self._try()

    async def release(self) -> None:
        """So that the next leader need not wait."""
        with suppress(OSError):
            lease = await self._api.request("GET", self._path, timeout=2)
            if lease["spec"].get("holderIdentity") == self._holder:
                lease["spec"]["holderIdentity"] = ""
                await self._api.request("PUT", self._path, lease, timeout=2)

    @property
    def _path(self) -> str:
        return f"{self._collection}/{self._name}"

    async def _try(self) -> bool:
        began = time.monotonic()
        try:
            lease = await self._read()
            if not self._is_ours_to_take(lease.get("spec", {})):
                return False
            spec = self._claim(lease.get("spec", {}))
            # With the version that we read, so of two rivals one fails.
            await self._api.request("PUT", self._path, lease | {"spec": spec}, timeout=5)
        except OSError as error:
            log.warning("Cannot take or renew Lease %s: %r", self._name, error)
            return False
        self._seen, self._renewed = spec, began
        return True

    async def _read(self) -> Object:
        try:
            return await self._api.request("GET", self._path, timeout=5)
        except ApiError as error:
            if error.code != 404:
                raise
        empty = {"metadata": {"name": self._name}, "spec": {}}
        return await self._api.request("POST", self._collection, empty, timeout=5)

    def _is_ours_to_take(self, spec: Object) -> bool:
        if spec != self._seen:
            self._seen, self._seen_since = spec, time.monotonic()
        expired = time.monotonic() - self._seen_since > spec.get("leaseDurationSeconds", 0)
        return expired or spec.get("holderIdentity", "") in ("", self._holder)

    def _claim(self, spec: Object) -> Object:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if spec.get("holderIdentity") != self._holder:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        held = {"holderIdentity": self._holder, "leaseDurationSeconds": DURATION_SECONDS}
        return spec | held | {"renewTime": now}
