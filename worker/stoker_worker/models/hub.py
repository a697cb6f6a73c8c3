"""Turns a model's name into local files: a folder, a file, or a hub repository at one revision."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants, errors

from stoker_api.protocol import BadInput, Interrupted, Phase
from stoker_worker.models.source import ModelSource, Repository
from stoker_worker.process import Process
from stoker_worker.storage import STATE_FOLDER, LocalStore, Store, writing_output

log = logging.getLogger(__name__)
T = TypeVar("T")


class Hub:
    """Finds a job's models. Files go to the Hugging Face cache, which HF_HOME places.

    The first process to ask for a repository pins its revision in `output`, for every rank and
    attempt of the job. Without a job, as in `stoker plan`, nothing is pinned.
    """

    def __init__(self, output: Store | None = None, process: Process | None = None) -> None:
        self._output = output
        self._process = process
        self._repositories: dict[str, Repository] = {}

    def locate(self, name: str) -> ModelSource:
        """`name` is a folder, a file, or `owner/repository[/path/inside][@revision]`."""
        path = Path(name).expanduser().absolute()
        if path.exists():
            folder, inside = (path, "") if path.is_dir() else (path.parent, path.name)
            return ModelSource(name, _Folder(folder, self), inside)
        if name.startswith(("/", ".", "~")) or "://" in name:
            raise _not_found(name)
        location, _, revision = name.partition("@")
        parts = location.strip("/").split("/")
        repository, inside = "/".join(parts[:2]), "/".join(parts[2:])
        key = f"{repository}@{revision or 'main'}"
        if key not in self._repositories:
            pin = self._pinned(key, lambda: _resolve(name, repository, revision or None))
            self._repositories[key] = _HubRepository(repository, pin, self)
        source = ModelSource(name, self._repositories[key], inside)
        if not source.has(""):
            raise BadInput("ModelNotFound", f"The repository {repository} holds no {inside}.")
        return source

    def digest(self, file: Path) -> str:
        """A file's SHA-256, remembered in the cache while its size and modification time hold."""
        file = file.resolve()
        info = file.stat()
        if info.st_size < 2**20:
            return self._hash(file)
        identity = f"{file.as_uri()} {info.st_size} {info.st_mtime_ns}"
        name = hashlib.sha256(identity.encode()).hexdigest()
        memos = LocalStore(Path(constants.HF_HOME, "stoker", "digests"))
        with suppress(OSError):  # a read-only cache only costs time
            memos.local_path().mkdir(parents=True, exist_ok=True)
            with FileLock(memos.local_path(f"{name}.lock")):
                if not memos.exists(name):
                    memos.write(name, self._hash(file).encode())
            return memos.read(name).decode()
        return self._hash(file)

    def watch_download(self, repository: str, download: Callable[[], T]) -> T:
        """Report a heartbeat whenever the cache grows, whichever process is filling it."""
        if self._process is None:
            return download()
        cache = _cache_of(repository)
        reporter, size = self._process.reporter, -1
        before = reporter.state["phase"], reporter.state.get("detail", "")
        pool = ThreadPoolExecutor(1)
        future = pool.submit(download)
        pool.shutdown(wait=False)
        while wait([future], timeout=1).not_done:
            if self._process.stop.is_set():
                raise Interrupted
            if (grown := sum(entry.size for entry in cache.list("blobs"))) != size:
                size = grown
                reporter.phase(Phase.DOWNLOAD, f"Downloading {repository}: {size / 1e9:.1f} GB")
        reporter.phase(*before)
        return future.result()

    def _hash(self, file: Path) -> str:
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(16 * 2**20):
                digest.update(block)
                if self._process:
                    self._process.reporter.beat()
        return digest.hexdigest()

    def _pinned(self, key: str, resolve: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self._output is None or self._process is None:
            return resolve()
        pin = f"{STATE_FOLDER}/models/{self._process.job_uid}/{quote(key, safe='@')}.json"
        if not self._output.exists(pin):
            resolved = resolve()
            with writing_output(self._output):
                if self._output.create(pin, json.dumps(resolved).encode()):
                    log.info("Pinned %s at revision %s", key, resolved["revision"])
        return json.loads(self._output.read(pin))


class _Folder(Repository):
    def __init__(self, folder: Path, hub: Hub) -> None:
        self._folder, self._hub = folder, hub

    def has(self, path: str) -> bool:
        return (self._folder / path).exists()

    def is_file(self, path: str) -> bool:
        return (self._folder / path).is_file()

    def files_in(self, folder: str) -> list[str]:
        return sorted(file.name for file in (self._folder / folder).glob("*") if file.is_file())

    def fetch(self, paths: list[str]) -> Path:
        return self._folder

    def digest(self, path: str) -> str:
        return self._hub.digest(self._folder / path)


class _HubRepository(Repository):
    def __init__(self, name: str, pin: dict[str, Any], hub: Hub) -> None:
        self.revision = pin["revision"]
        self._name, self._hub = name, hub
        self._digests: dict[str, str | None] = pin["files"]

    def has(self, path: str) -> bool:
        return not path or any(f"{file}/".startswith(f"{path}/") for file in self._digests)

    def is_file(self, path: str) -> bool:
        return path in self._digests

    def files_in(self, folder: str) -> list[str]:
        split = (file.rpartition("/") for file in self._digests)
        return sorted(name for parent, _, name in split if parent == folder)

    def fetch(self, paths: list[str]) -> Path:
        def download(path: str) -> str:
            # The library locks each file, so of all the job's processes one downloads it.
            return huggingface_hub.hf_hub_download(self._name, path, revision=self.revision)

        def download_all() -> list[str]:
            with ThreadPoolExecutor(4) as pool, _explaining_refusals(self._name):
                return list(pool.map(download, paths))

        first = self._hub.watch_download(self._name, download_all)[0]
        return Path(first).parents[paths[0].count("/")]

    def digest(self, path: str) -> str:
        # The hub lists the digests of large files, so they need no download.
        return self._digests[path] or self._hub.digest(self.fetch([path]) / path)


def _resolve(name: str, repository: str, revision: str | None) -> dict[str, Any]:
    """The commit that a revision names now, and its files. Offline, what the cache has."""
    try:
        with _explaining_refusals(name):
            api = huggingface_hub.HfApi()
            info = api.model_info(repository, revision=revision, files_metadata=True, timeout=30)
    except BadInput:
        raise
    except Exception as error:  # the library's versions raise different errors without a network
        return _cached(name, repository, revision, error)
    files = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or []}
    return {"revision": info.sha, "files": files}


def _cache_of(repository: str) -> LocalStore:
    return LocalStore(Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}"))


def _cached(name: str, repository: str, revision: str | None, cause: Exception) -> dict[str, Any]:
    cache = _cache_of(repository)
    revision = revision or "main"
    if cache.exists(f"refs/{revision}"):
        revision = cache.read(f"refs/{revision}").decode().strip()
    elif revision == "main":  # downloads by commit, as ours are, leave no ref
        snapshots = cache.local_path("snapshots").glob("*")
        revision = max(snapshots, key=lambda path: path.stat().st_mtime, default=Path("-")).name
    files = dict.fromkeys(entry.key for entry in cache.child(f"snapshots/{revision}").list())
    if not files and isinstance(cause, errors.HfHubHTTPError):
        raise cause  # the hub is busy or down, which a retry can outlast
    if not files:
        raise BadInput(
            "ModelNotFound",
            f"The model {name} is not a folder or file at {Path(name).absolute()}, is not in the "
            f"cache at {constants.HF_HUB_CACHE}, and the hub cannot be reached ({cause}). Correct "
            "the name, let the workers reach the hub, or copy the model to a volume.",
        )
    log.warning("The hub cannot be reached (%s): using %s from the cache", cause, repository)
    return {"revision": revision, "files": files}


@contextmanager
def _explaining_refusals(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise BadInput(
            "ModelGated",
            f"The model {name} is gated. Accept its terms on the hub, then give the workers that "
            "account's token as HF_TOKEN, in workers.env.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise BadInput("ModelNotFound", f"The hub has no such revision of {name}.") from error
    except errors.HFValidationError as error:
        raise _not_found(name) from error
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise
        hub = ", and the hub has no public model of that name (a private one needs HF_TOKEN)"
        raise _not_found(name, hub) from error
    except PermissionError as error:
        raise BadInput(
            "CacheNotWritable",
            f"{name} cannot be downloaded to {constants.HF_HUB_CACHE}: {error.strerror}. Set "
            "workers.securityContext.fsGroup, or point HF_HOME at a writable folder.",
        ) from error


def _not_found(name: str, on_the_hub: str = "") -> BadInput:
    return BadInput(
        "ModelNotFound",
        f"The model {name} was not found: there is no folder or file at {Path(name).absolute()}"
        f"{on_the_hub}. Give a hub id, or a path on one of workers.volumes.",
    )
