"""`stoker watch`."""

from typing import TYPE_CHECKING, Annotated

import typer

from stoker_cli.cluster import Context, Kubeconfig, Namespace, kinds_and_name, on_cluster

if TYPE_CHECKING:
    from stoker_cli.board import Board
    from stoker_operator.kube.api import Api, Object

_WATCH_SECONDS = 300


def watch(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            help="Only these jobs, until they have all ended: NAME, encjob/NAME or trjob/NAME.",
        ),
    ] = None,
    namespace: Namespace = None,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A")] = False,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show live progress bars for a cluster's jobs."""
    import asyncio

    from stoker_cli.board import Board

    async def show(api: "Api", namespace: str) -> None:
        with Board(with_namespace=all_namespaces) as board:
            watcher = _Watcher(api, board, None if all_namespaces else namespace, names or [])
            await watcher.list_jobs()
            if missing := watcher.missing():
                raise OSError(
                    f"There is no job {missing[0]} in {watcher.namespace or 'the cluster'}"
                )
            if not watcher.jobs:
                board.print(f"No jobs in {watcher.namespace or 'the cluster'} yet")
            while not watcher.is_done():
                try:
                    await watcher.follow()
                    await watcher.list_jobs()
                except OSError as error:
                    board.print(f"Trying again: {error or 'the API server does not answer'}")
                    await asyncio.sleep(5)
        if watcher.missing() or "Failed" in watcher.phases():
            raise typer.Exit(1)

    on_cluster(show, namespace, context, kubeconfig)


class _Watcher:
    def __init__(self, api: "Api", board: "Board", namespace: str | None, names: list[str]) -> None:
        self.jobs: dict[str, Object] = {}  # by uid
        self.namespace = namespace
        self._api = api
        self._board = board
        self._names = names
        self._versions: dict[str, str] = {}  # by collection

    def missing(self) -> list[str]:
        jobs = self.jobs.values()
        return [name for name in self._names if not any(_is_named(job, name) for job in jobs)]

    def phases(self) -> set[str | None]:
        return {job.get("status", {}).get("phase") for job in self.jobs.values()}

    def is_done(self) -> bool:
        return bool(self._names) and self.phases() <= {"Succeeded", "Failed"}

    async def list_jobs(self) -> None:
        from stoker_api.jobs import KINDS
        from stoker_operator.kube.api import jobs_path

        listed = []
        for path in (jobs_path(kind, self.namespace) for kind in KINDS):
            async for page in self._api.pages(path):
                self._versions[path] = page["metadata"]["resourceVersion"]
                listed += page["items"]
        for uid in self.jobs.keys() - {job["metadata"]["uid"] for job in listed}:
            self._take("DELETED", self.jobs[uid])
        for job in listed:
            self._take("ADDED", job)

    async def follow(self) -> None:
        """Until a watch ends, or the named jobs have."""
        import asyncio

        async def read(path: str, version: str) -> None:
            async for event in self._api.watch(path, version, _WATCH_SECONDS):
                if event["type"] == "ERROR":  # expired
                    return
                self._take(event["type"], event["object"])
                if self.is_done():
                    return

        tasks = [asyncio.create_task(read(*each)) for each in self._versions.items()]
        try:
            await next(iter(asyncio.as_completed(tasks)))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _take(self, change: str, job: "Object") -> None:
        if self._names and not any(_is_named(job, name) for name in self._names):
            return
        if change == "DELETED":
            self.jobs.pop(job["metadata"]["uid"], None)
            self._board.remove(job)
        else:
            self.jobs[job["metadata"]["uid"]] = job
            self._board.show(job)


def _is_named(job: "Object", reference: str) -> bool:
    kinds, name = kinds_and_name(reference)
    return job["kind"] in kinds and job["metadata"]["name"] == name
