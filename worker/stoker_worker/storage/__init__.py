"""One interface over local disk, buckets and the hub, with one primitive: create-if-absent."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from stoker_api.protocol import BadInput
from stoker_worker.storage.base import (
    BUCKET_VARIABLES,
    HUB_SCHEME,
    Buffer,
    Entry,
    Store,
    is_absolute,
)
from stoker_worker.storage.local import LocalStore

__all__ = [
    "STATE_FOLDER",
    "Buffer",
    "Entry",
    "LocalStore",
    "Store",
    "is_absolute",
    "open_file",
    "open_store",
    "writing_output",
]

# Stoker's own bookkeeping, inside every output.
STATE_FOLDER = ".stoker"


def open_store(location: str) -> Store:
    """A folder, relative to the current one, or an address such as `s3://bucket/prefix`."""
    scheme, separator, _ = location.partition("://")
    if not separator:
        return LocalStore(location)
    if scheme == HUB_SCHEME:
        from stoker_worker.storage.hub_dataset import HubDatasetStore

        return HubDatasetStore(location)
    if scheme not in BUCKET_VARIABLES:
        message = f"{location} is neither a path nor an s3://, gs://, az:// or hf:// address."
        raise BadInput("UnknownStorage", message)
    from stoker_worker.storage.bucket import BucketStore

    return BucketStore(location)


def open_file(location: str) -> tuple[Store, str]:
    """A file's folder, and its key there."""
    folder, name = os.path.split(location)
    return open_store(folder or "."), name


@contextmanager
def writing_output(output: Store) -> Iterator[None]:
    """Around a job's first write: a refusal there is the user's to mend, not worth a retry."""
    try:
        yield
    except OSError as error:
        lasting = isinstance(error, PermissionError | FileNotFoundError | NotADirectoryError)
        if not lasting and error.errno != errno.EROFS:
            raise
        variables = BUCKET_VARIABLES.get(output.url.partition("://")[0])
        cure = (
            f"Check that the bucket exists and that the {variables}* keys may write to it."
            if variables
            else f"Put output.path in a folder that user {os.getuid()} may write, on a volume that "
            "is not readOnly. workers.securityContext.fsGroup makes a new volume writable."
        )
        message = f"The output {output.url} cannot be written: {error.strerror or error}. {cure}"
        raise BadInput("OutputNotWritable", message) from error
