"""Turns a model's name into local files: a folder, a file, or a hub repository at one revision."""

import hashlib
import json
import logging
import time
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
from stoker_worker.runtime.process import Process
from stoker_worker.storage import STATE_FOLDER, LocalStore, Store, writing_output
from stoker_worker.weights import hub_cache
from stoker_worker.weights.location import ModelSource, Repository

log = logging.getLogger(__name__)
T = TypeVar("T")

# Seconds between tries. Workers without a route to the hub should not wait long for nothing.
_WAITS_WHILE_BUSY = (1, 2, 4, 8, 15, 30)
_WAITS_WHILE_UNREACHABLE = (1,)


class Hub:
    """Finds a job's models. Files go to the Hugging Face cache, which HF_HOME places.

    The first process to ask for a repository pins its revision in `output`, for every rank and
    attempt of the job. Without a job, as in `stoker plan`, nothing is pinned.
    """

    def __init__(self, output: Store | None = None, process: Process | None = None) -> None:
        self._output = output
        self._process = process
        self._repositories: dict[str, Repository] = {}
        self._cached: list[str] = []  # the repositories that the hub could not be asked about

    def locate(self, name: str) -> ModelSource:
        """`name` is a folder, a file, or `owner/repository[/path/inside][@revision]`."""
        path = Path(name).expanduser().absolute()
        if path.exists():
            # A file may be a link to one without a suffix, as in the cache, so it keeps its name.
            path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
            return ModelSource(name, _Disk(self), str(path).removeprefix("/"))
        if name.startswith(("/", ".", "~")) or "://" in name:
            raise _not_found(name)
        location, _, revision = name.partition("@")
        parts = location.strip("/").split("/")
        repository, inside = "/".join(parts[:2]), "/".join(parts[2:])
        key = f"{repository}@{revision or 'main'}"
        if key not in self._repositories:
            self._repositories[key] = self._open(key, name, repository, revision or None)
        source = ModelSource(name, self._repositories[key], inside)
        if not source.has(""):
            message = f"The repository {repository} holds no {inside}."
            raise source.repository.lacks(message, "ModelNotFound")
        return source

    def note(self, topic: str, text: str) -> None:
        """Tell the user something about a model: in the job's status, if there is a job."""
        if self._process:
            self._process.note(topic, text)
        else:
            log.warning("%s", text)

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
        cache = hub_cache.folder_of(repository)
        reporter, size = self._process.reporter, -1
        before = reporter.state["phase"], reporter.state.get("detail", "")
        pool = ThreadPoolExecutor(1)
        future = pool.submit(download)
        pool.shutdown(wait=False)
        while wait([future], timeout=1).not_done:
            if self._process.stop.is_set():
                hub_cache.discard_own_downloads(repository)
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

    def _open(self, key: str, name: str, repository: str, revision: str | None) -> Repository:
        pin = self._read_pin(key)
        # Only the hub lists digests, so a pin without any came from the cache. That settles the
        # revision, but the hub may have more files.
        if pin and any(pin["files"].values()):
            return _HubRepository(repository, pin, self)
        revision = pin["revision"] if pin else revision
        outage = None
        try:
            listing = self._ask(name, repository, revision)
        except _Outage as error:
            outage, listing = error, _from_cache(name, repository, revision, error)
        pin = pin or self._write_pin(key, listing)
        if pin["revision"] != listing["revision"]:  # another process was first
            return self._open(key, name, repository, revision)
        if outage is None:
            return _HubRepository(repository, listing, self)
        if not outage.is_chosen:
            self._cached.append(f"{repository}@{pin['revision'][:7]}")
            cached = f"the cache's copy was used, which may be old: {', '.join(self._cached)}"
            self.note("hub", f"The hub {outage}, so {cached}.")
        return _CachedRepository(repository, listing, self, outage)

    def _ask(self, name: str, repository: str, revision: str | None) -> dict[str, Any]:
        tries = 0
        while True:
            try:
                return _listing(name, repository, revision)
            except _Outage as outage:
                if tries >= len(outage.waits):
                    raise
                log.warning("The hub %s. Asking for %s again", outage, repository)
                self._pause(outage.waits[tries])
                tries += 1

    def _pause(self, seconds: float) -> None:
        if self._process:
            self._process.reporter.beat()
            self._process.pause(seconds)
        else:
            time.sleep(seconds)

    def _read_pin(self, key: str) -> dict[str, Any] | None:
        if self._output and self._process and self._output.exists(_pin_key(key, self._process)):
            return json.loads(self._output.read(_pin_key(key, self._process)))
        return None

    def _write_pin(self, key: str, listing: dict[str, Any]) -> dict[str, Any]:
        """Returns the pin that holds."""
        if self._output and self._process:
            with writing_output(self._output):
                if self._output.create(_pin_key(key, self._process), json.dumps(listing).encode()):
                    log.info("Pinned %s at revision %s", key, listing["revision"])
        return self._read_pin(key) or listing


class _Outage(Exception):
    """The hub gave no answer. Its text ends a sentence that starts with "The hub"."""

    def __init__(self, cause: Exception) -> None:
        self.is_chosen = isinstance(cause, errors.OfflineModeIsEnabled)
        self.is_busy = isinstance(cause, errors.HfHubHTTPError)
        self.waits: tuple[float, ...] = ()
        if isinstance(cause, errors.HfHubHTTPError):
            self.waits = _WAITS_WHILE_BUSY
            super().__init__(f"is busy or down (HTTP {cause.response.status_code})")
        elif self.is_chosen:
            super().__init__("cannot be reached (HF_HUB_OFFLINE is set)")
        else:
            self.waits = _WAITS_WHILE_UNREACHABLE
            super().__init__(f"cannot be reached ({str(cause)[:100]})")


class _Disk(Repository):
    """Its paths start at the root of the file system."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    def has(self, path: str) -> bool:
        return Path("/", path).exists()

    def is_file(self, path: str) -> bool:
        return Path("/", path).is_file()

    def files_in(self, folder: str) -> list[str]:
        return sorted(file.name for file in Path("/", folder).glob("*") if file.is_file())

    def fetch(self, paths: list[str]) -> Path:
        return Path("/")

    def digest(self, path: str) -> str:
        return self._hub.digest(Path("/", path))

    def locate(self, path: str) -> str:
        return f"/{path}"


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
            hub_cache.discard_abandoned_downloads(self._name)
            with ThreadPoolExecutor(4) as pool, _explaining_refusals(self._name):
                return list(pool.map(download, paths))

        first = self._hub.watch_download(self._name, download_all)[0]
        return Path(first).parents[paths[0].count("/")]

    def digest(self, path: str) -> str:
        # The hub lists the digests of large files, so they need no download.
        return self._digests[path] or self._hub.digest(self.fetch([path]) / path)

    def locate(self, path: str) -> str:
        return f"{self._name}/{path}".rstrip("/") + f"@{self.revision}"


class _CachedRepository(_HubRepository):
    """As much of a repository as the cache holds: jobs download only the parts that they need."""

    is_whole = False

    def __init__(self, name: str, listing: dict[str, Any], hub: Hub, outage: _Outage) -> None:
        super().__init__(name, listing, hub)
        self._outage = outage

    def lacks(self, message: str, reason: str = "ModelIncomplete") -> Exception:
        cause = f"The hub {self._outage}, and the cache holds only a part of {self._name}."
        if self._outage.is_chosen:
            return BadInput(reason, f"{cause} Unset HF_HUB_OFFLINE to get the rest. {message}")
        return ConnectionError(f"{cause} {message}")  # the job's next attempt asks again


def _pin_key(key: str, process: Process) -> str:
    return f"{STATE_FOLDER}/models/{process.job_uid}/{quote(key, safe='@')}.json"


def _listing(name: str, repository: str, revision: str | None) -> dict[str, Any]:
    """The commit that a revision names now, and its files."""
    try:
        with _explaining_refusals(name):
            api = huggingface_hub.HfApi()
            info = api.model_info(repository, revision=revision, files_metadata=True, timeout=30)
    except BadInput:
        raise
    except Exception as error:  # the library's versions raise different errors without a network
        raise _Outage(error) from error
    files = {file.rfilename: file.lfs and file.lfs.sha256 for file in info.siblings or []}
    return {"revision": info.sha, "files": files}


def _from_cache(
    name: str, repository: str, revision: str | None, outage: _Outage
) -> dict[str, Any]:
    commit, files = hub_cache.snapshot(repository, revision or "main")
    if files:
        return {"revision": commit, "files": dict.fromkeys(files)}
    if outage.is_busy:
        raise ConnectionError(f"{name} cannot be downloaded: the hub {outage}.") from outage
    raise BadInput(
        "ModelNotFound",
        f"The model {name} is not a folder or file at {Path(name).absolute()}, is not in the "
        f"cache at {constants.HF_HUB_CACHE}, and the hub {outage}. Correct "
        "the name, let the workers reach the hub, or copy the model to a volume.",
    ) from outage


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
