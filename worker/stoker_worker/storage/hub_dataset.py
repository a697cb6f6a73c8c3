"""A dataset on the Hugging Face hub, read in place: `hf://datasets/OWNER/NAME[@revision][/path]`."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import BinaryIO, NamedTuple, NoReturn
from urllib.parse import unquote

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from stoker_api.protocol import BadInput
from stoker_worker.storage.base import Buffer, Entry, Store
from stoker_worker.storage.ranges import open_by_range

# A revision ends at the next slash, but for the hub's own branches, whose names hold two.
_ADDRESS = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/[\w.-]+|[^/]+))?(?:/(.*))?", re.DOTALL
)
_COMMIT = re.compile("[0-9a-f]{40}")
_TIMEOUT_SECONDS = 60


class Address(NamedTuple):
    repository: str
    revision: str
    path: str

    @classmethod
    def parse(cls, url: str) -> "Address":
        if not (match := _ADDRESS.fullmatch(url)):
            raise BadInput(
                "UnknownStorage",
                f"{url} is not the address of files on the hub. Write it as "
                "hf://datasets/OWNER/NAME[@revision][/path].",
            )
        return cls(match[1], unquote(match[2] or "main"), (match[3] or "").strip("/"))

    def url_at(self, commit: str) -> str:
        return f"hf://datasets/{self.repository}@{commit}/{self.path}".rstrip("/")


def current_commit(address: Address) -> str:
    """The commit that the address's revision names now."""
    repository, revision, _ = address
    with _as_os_errors(f"hf://datasets/{repository}@{revision}"):
        api = HfApi()
        info = api.dataset_info(
            repository, revision=revision, expand=["sha", "gated"], timeout=_TIMEOUT_SECONDS
        )
        if info.gated:  # its files are listed to anyone, and each would then fail by itself
            api.auth_check(repository, repo_type="dataset")
    return str(info.sha)


class HubDatasetStore(Store):
    """A file's version is the hash of its content, so a new commit changes only what it touched."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._repository, self._revision, self._folder = Address.parse(self.url)

    def child(self, prefix: str) -> "HubDatasetStore":
        return HubDatasetStore(self.locate(prefix))

    def open(self, key: str) -> BinaryIO:
        return open_by_range(self, key, self._head(key).size)

    def read(self, key: str) -> bytes:
        return self._get(key, {})[1]

    def read_range(self, key: str, start: int, length: int) -> bytes:
        if length == 0:
            return b""
        status, data = self._get(key, {"Range": f"bytes={start}-{start + length - 1}"})
        # A server, such as a mirror, may answer a range with the whole file.
        return data if status == 206 else data[start : start + length]

    def stat(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return self._head(key)
        return None

    def list(self, prefix: str = "") -> Iterator[Entry]:
        root = self._path("")
        has_begun = False
        try:
            with _as_os_errors(self.locate(prefix)):
                for item in HfApi().list_repo_tree(
                    self._repository,
                    self._path(prefix),
                    recursive=True,
                    revision=self._revision,
                    repo_type="dataset",
                ):
                    has_begun = True
                    if isinstance(item, RepoFile):
                        key = item.path.removeprefix(f"{root}/")
                        yield Entry(key, item.size, item.lfs.sha256 if item.lfs else item.blob_id)
        except FileNotFoundError:
            if has_begun:
                raise

    def write(self, key: str, data: Buffer | Iterable[Buffer]) -> None:
        self._refuse()

    def create(self, key: str, data: Buffer) -> bool:
        self._refuse()

    def move(self, source: str, target: str) -> None:
        self._refuse()

    def delete(self, key: str) -> None:
        self._refuse()

    def delete_tree(self, prefix: str) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise BadInput(
            "OutputNotWritable",
            f"{self.url} cannot be an output, since Stoker only reads from the hub. Put "
            "output.path on a volume or in a bucket, and upload the result from there.",
        )

    def _path(self, key: str) -> str:
        """From the repository's root. In a URL, `..` could lead to another repository."""
        path = posixpath.normpath(f"./{self._folder}/{key}")
        if path.partition("/")[0] == "..":
            raise FileNotFoundError(f"{self.locate(key)} lies outside the dataset")
        return "" if path == "." else path

    def _file_url(self, key: str) -> str:
        if not (path := self._path(key)):
            raise FileNotFoundError(f"{self.url} is a folder")
        return hf_hub_url(self._repository, path, repo_type="dataset", revision=self._revision)

    def _head(self, key: str) -> Entry:
        ask = _lasting_metadata if _COMMIT.fullmatch(self._revision) else _metadata
        with _as_os_errors(self.locate(key)):
            return Entry(key, *ask(self._file_url(key)))

    def _get(self, key: str, headers: dict[str, str]) -> tuple[int, bytes]:
        headers = build_hf_headers() | {"Accept-Encoding": "identity"} | headers
        with _as_os_errors(self.locate(key)):
            reply = http_backoff(
                "GET", self._file_url(key), headers=headers, timeout=_TIMEOUT_SECONDS
            )
            hf_raise_for_status(reply)
        return reply.status_code, reply.content


def _metadata(url: str) -> tuple[int, str]:
    found = get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS, retry_on_errors=True)
    if found.size is None or found.etag is None:
        raise OSError("the hub's answer lacks the file's size or ETag")
    return found.size, found.etag


# A commit's files never change, and an archive is opened once for each of its samples.
_lasting_metadata = lru_cache(4096)(_metadata)


@contextmanager
def _as_os_errors(url: str) -> Iterator[None]:
    """A PermissionError is one that the user must mend, and its text says how."""
    try:
        yield
    except errors.EntryNotFoundError:
        raise FileNotFoundError(f"{url}: the dataset has no such file") from None
    except errors.GatedRepoError:
        raise PermissionError(
            f"{url} is gated. Accept its terms on the hub, then give the workers that account's "
            "token as HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise PermissionError(f"{url} names a revision that the hub lacks. Correct it") from None
    except errors.OfflineModeIsEnabled:
        raise PermissionError(f"{url} is read from the hub, so unset HF_HUB_OFFLINE") from None
    except FileNotFoundError:
        raise
    except Exception as error:  # the library's versions raise different errors without a network
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise PermissionError(
                f"{url} is no public dataset on the hub. Correct its name or, for a private one, "
                "give the workers a token that may read it as HF_TOKEN"
            ) from None
        cause = f"HTTP {status}" if status else str(error)[:100]
        raise ConnectionError(f"{url}: the hub is busy or cannot be reached ({cause})") from None
