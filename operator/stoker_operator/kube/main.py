"""The operator's process: probes and metrics always, and the jobs while it leads."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from contextlib import suppress

from aiohttp import web
from kubernetes.aio import config
from kubernetes.aio.client import Configuration
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from pydantic import ValidationError

from stoker_operator.kube.api import Api
from stoker_operator.kube.lease import Lease
from stoker_operator.kube.runtime import KubeRuntime
from stoker_operator.kube.settings import Settings
from stoker_operator.kube.watcher import ClusterWatcher
from stoker_operator.metrics import Metrics

log = logging.getLogger(__name__)


def main() -> None:
    try:
        settings = Settings.from_environment()
    except ValidationError as error:
        problems = (f"STOKER_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        sys.exit("\n".join(problems))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("stoker_operator").setLevel(settings.log_level.upper())
    # We hold a connection to each pod, and some container runtimes start us at 1024 files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Each pod's request lives long enough to count towards a full collection, which halts us.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    with suppress(asyncio.CancelledError):
        asyncio.run(_operate(settings))


async def _operate(settings: Settings) -> None:
    configuration = await _configuration()
    # The Lease has its own connections, so that a flood of work cannot delay its renewal.
    api, lease_api, metrics = Api(configuration), Api(configuration), Metrics()
    ProcessCollector(registry=metrics.registry)
    runtime = KubeRuntime(api, settings, metrics)
    watcher = ClusterWatcher(api, runtime.cache, settings.namespaces)
    await _serve(settings.port, metrics, watcher)
    this_task = asyncio.current_task()
    assert this_task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, this_task.cancel)
    lease = holding = None
    try:
        if settings.lease_namespace:
            lease = Lease(
                lease_api, settings.lease_namespace, settings.lease_name, settings.pod_name
            )
            log.info("Waiting to lead, as %s", settings.pod_name)
            await lease.acquire()
            holding = asyncio.create_task(_hold(lease))
        log.info("Leading, in %s", ", ".join(settings.namespaces) or "all namespaces")
        metrics.leader.set(1)
        await watcher.run(synced=runtime.start)
    finally:
        await runtime.close()
        if lease and holding:
            holding.cancel()
            await lease.release()
        await api.close()
        await lease_api.close()


async def _hold(lease: Lease) -> None:
    await lease.hold()
    # Starting afresh ends every write at once, and unlike an exit brings no back-off from the
    # kubelet. Nothing is lost: all that we know comes from the cluster.
    log.warning("Lost the lead")
    os.execv(sys.executable, sys.orig_argv)


async def _configuration() -> Configuration:
    # Otherwise aiohttp looks for proxies and a .netrc, in a thread, at each request.
    configuration = Configuration(client_session_kwargs={"trust_env": False})
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(configuration)
    elif path := os.environ.get("KUBECONFIG"):
        await config.load_kube_config(path, client_configuration=configuration)
    else:
        sys.exit("Outside a cluster, set KUBECONFIG to say which cluster to operate")
    return configuration


async def _serve(port: int, metrics: Metrics, watcher: ClusterWatcher) -> None:
    async def expose(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(metrics.registry), headers=headers)

    async def probe(_: web.Request) -> web.Response:
        if watcher.is_dead:
            return web.Response(status=503, text="a watch has stopped delivering changes\n")
        return web.Response(text="ok\n")

    application = web.Application()
    application.add_routes(
        [web.get("/metrics", expose), web.get("/healthz", probe), web.get("/readyz", probe)]
    )
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, port=port).start()
