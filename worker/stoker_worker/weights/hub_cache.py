"""The Hugging Face cache on disk: what it holds of a repository, and its unfinished downloads."""

from contextlib import ExitStack, suppress
from pathlib import Path
from time import sleep

from filelock import FileLock
from huggingface_hub import constants

from stoker_worker.storage import LocalStore

_WATCH_SECONDS = 5


def folder_of(repository: str) -> LocalStore:
    return LocalStore(Path(constants.HF_HUB_CACHE, _folder_name(repository)))


def snapshot(repository: str, revision: str) -> tuple[str, list[str]]:
    """The commit that a revision named when it was cached, and its files that are here."""
    cache = folder_of(repository)
    if cache.exists(f"refs/{revision}"):
        revision = cache.read(f"refs/{revision}").decode().strip()
    elif revision == "main":  # downloads by commit, as ours are, leave no ref
        snapshots = cache.local_path("snapshots").glob("*")
        revision = max(snapshots, key=lambda path: path.stat().st_mtime, default=Path("-")).name
    return revision, [entry.key for entry in cache.child(f"snapshots/{revision}").list()]


def discard_abandoned_downloads(repository: str) -> None:
    """The library never resumes a download, and a killed process cannot remove its own.

    A writer holds its blob's lock. Some network file systems grant a lock to all who ask, so a
    file must also stay as it is for a while.
    """
    locks = Path(constants.HF_HUB_CACHE, ".locks", _folder_name(repository))
    unfinished = _unfinished(repository)
    idle: dict[Path, tuple[int, int]] = {}
    with ExitStack() as held:
        for blob in {_blob_of(file) for file in unfinished}:
            with suppress(OSError):  # the lock is taken, or the cache is read-only
                held.enter_context(FileLock(locks / f"{blob}.lock", timeout=0, mode=0o664))
                idle |= {file: _progress(file) for file in unfinished if _blob_of(file) == blob}
        if idle:
            sleep(_WATCH_SECONDS)
        for file, before in idle.items():
            with suppress(OSError):
                if _progress(file) == before:
                    file.unlink()


def discard_own_downloads(repository: str) -> None:
    """For a process that is about to exit without waiting for them."""
    open_files = set()
    for descriptor in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # closed since it was listed
            open_files.add(descriptor.readlink())
    for file in _unfinished(repository):
        if file.resolve() in open_files:
            file.unlink(missing_ok=True)


def _folder_name(repository: str) -> str:
    return f"models--{repository.replace('/', '--')}"


def _unfinished(repository: str) -> list[Path]:
    return list(folder_of(repository).local_path("blobs").glob("*.incomplete"))


def _blob_of(file: Path) -> str:
    return file.name.partition(".")[0]


def _progress(file: Path) -> tuple[int, int]:
    with file.open("rb"):  # opening makes an NFS client ask the server again
        info = file.stat()
    return info.st_size, info.st_mtime_ns
