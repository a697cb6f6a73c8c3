"""One small interface over local disk and S3, with one primitive: create-if-absent."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from stoker_api.protocol import BadInput
from stoker_worker.storage.base import Buffer, Entry, Store, is_absolute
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
    """A folder, relative to the current one, or `s3://bucket/prefix`."""
    scheme, separator, _ = location.partition("://")
    if not separator:
        return LocalStore(location)
    if scheme != "s3":
        raise BadInput("UnknownStorage", f"{location} is neither a path nor an s3:// address.")
    from stoker_worker.storage.s3 import S3Store

    return S3Store(location)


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
        cure = (
            "Check that the bucket exists and that the AWS_* keys may write to it."
            if output.local_path() is None
            else f"Put output.path in a folder that user {os.getuid()} may write, on a volume that "
            "is not readOnly. workers.securityContext.fsGroup makes a new volume writable."
        )
        message = f"The output {output.url} cannot be written: {error.strerror or error}. {cure}"
        raise BadInput("OutputNotWritable", message) from error
