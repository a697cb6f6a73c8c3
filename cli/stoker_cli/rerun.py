"""`stoker rerun`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from stoker_cli.cluster import Context, Kubeconfig, Namespace, kinds_and_name, on_cluster
from stoker_cli.validate import Overrides

if TYPE_CHECKING:
    from stoker_operator.kube.api import Api, Object

_KEPT_METADATA = ("name", "namespace", "labels", "annotations", "ownerReferences")
_DELETION_SECONDS = 30


def rerun(
    name: Annotated[str, typer.Argument(help="A job's name, or encjob/NAME or trjob/NAME.")],
    overrides: Overrides = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Run a cluster's finished job again. It goes on from what its output holds."""

    async def replace(api: "Api", namespace: str) -> None:
        old = await _find(api, namespace, name)
        title = f"{old['kind']} {old['metadata']['name']}"
        if (phase := old.get("status", {}).get("phase")) not in ("Succeeded", "Failed"):
            raise OSError(f"{title} is {phase or 'Pending'}: only a finished job can be rerun")
        await _replace(api, old, _successor(old, overrides or []))
        typer.echo(f"{title} runs again")

    on_cluster(replace, namespace, context, kubeconfig)


async def _find(api: "Api", namespace: str, reference: str) -> "Object":
    from stoker_operator.kube.api import jobs_path

    kinds, name = kinds_and_name(reference)
    query = {"fieldSelector": f"metadata.name={name}"}
    found = []
    for kind in kinds:
        found += (await api.request("GET", jobs_path(kind, namespace), query=query))["items"]
    if not found:
        raise OSError(f"There is no job {reference} in namespace {namespace}")
    if len(found) > 1:
        raise OSError(f"Two jobs are named {name}: say encjob/{name} or trjob/{name}")
    return dict(found[0])


def _successor(old: "Object", overrides: list[str]) -> "Object":
    from stoker_api import manifests
    from stoker_api.base import DATASETS_ANNOTATION

    metadata = {key: old["metadata"][key] for key in _KEPT_METADATA if key in old["metadata"]}
    # Its EncodeJobs may have expired, and then only its status says where their outputs lie.
    if datasets := old["status"].get("run", {}).get("datasets"):
        inherited = {DATASETS_ANNOTATION: json.dumps(datasets)}
        metadata["annotations"] = metadata.get("annotations", {}) | inherited
    new = {key: old[key] for key in ("apiVersion", "kind", "spec")} | {"metadata": metadata}
    try:
        for override in overrides:
            manifests.apply_override([new], override)
    except manifests.ManifestError as error:
        raise OSError(str(error)) from None
    return new


async def _replace(api: "Api", old: "Object", new: "Object") -> None:
    """A finished job never changes its phase, so a new one of the same name takes its place."""
    import asyncio

    from stoker_operator.kube.api import ApiError, jobs_path

    path = jobs_path(old["kind"], old["metadata"]["namespace"])

    async def create(**query: str) -> bool:
        try:
            await api.request("POST", path, new, {"fieldValidation": "Strict", **query})
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
            return False
        return True

    await create(dryRun="All")  # if the new job would be refused, the old one stays
    same_job = {"preconditions": {"uid": old["metadata"]["uid"]}}
    await api.request("DELETE", f"{path}/{old['metadata']['name']}", same_job)
    try:
        async with asyncio.timeout(_DELETION_SECONDS):
            while not await create():
                await asyncio.sleep(0.5)
    except BaseException:
        typer.echo("The old job is deleted, but the new one is not made. Apply this:", err=True)
        typer.echo(json.dumps(new, indent=2))
        raise
