"""Holds a job to one commit of each dataset that it reads from the hub."""

import logging
from urllib.parse import quote

from stoker_api.protocol import BadInput
from stoker_worker.storage import STATE_FOLDER, Store, writing_output
from stoker_worker.storage.base import HUB_SCHEME

log = logging.getLogger(__name__)


def pinned(location: str, output: Store, job_uid: str) -> str:
    """An hf:// address with a commit as its revision. Any other location stays as it is.

    The first process to ask records the commit in `output`, for every rank and attempt of the job.
    """
    if not location.startswith(f"{HUB_SCHEME}://"):
        return location
    from stoker_worker.storage.hub_dataset import Address, current_commit

    address = Address.parse(location)
    name = f"{address.repository}@{address.revision}"
    key = f"{STATE_FOLDER}/hub-datasets/{job_uid}/{quote(name, safe='@')}"
    with writing_output(output):
        is_pinned = output.exists(key)
    if not is_pinned:
        try:
            commit = current_commit(address)
        except PermissionError as error:
            raise BadInput("InputNotReadable", f"{error}.") from error
        with writing_output(output):
            if output.create(key, commit.encode()):
                log.info("Pinned the dataset %s at revision %s", name, commit)
    return address.url_at(output.read(key).decode())
