"""One part of a model, and which of the files around it are really needed."""

import hashlib
import json
import posixpath
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stoker_api.protocol import BadInput

_FORMS = [
    ("model", "safetensors"),
    ("diffusion_pytorch_model", "safetensors"),
    ("pytorch_model", "bin"),
    ("diffusion_pytorch_model", "bin"),
]
# Each name with its variant, in order of preference: a repository often holds the same weights in
# several forms. Of two halved copies, fp16 keeps more digits.
_WEIGHTS = {
    name: variant
    for variant, tag in [(None, ""), ("fp32", ".fp32"), ("fp16", ".fp16"), ("bf16", ".bf16")]
    for stem, form in _FORMS
    for name in (f"{stem}{tag}.{form}", f"{stem}.{form}.index{tag}.json")
}
# Configuration, tokenizers, schedulers, and code, which runs only if the job asks for it.
_SETTINGS_SUFFIXES = (".json", ".model", ".txt", ".spm", ".jinja", ".py")


class Repository(ABC):
    """A tree of files that can be made local."""

    revision: str | None = None
    is_whole = True  # or it may have files beyond those that we know of

    @abstractmethod
    def has(self, path: str) -> bool: ...

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def files_in(self, folder: str) -> list[str]: ...

    @abstractmethod
    def fetch(self, paths: list[str]) -> Path:
        """The local root, under which these files now lie."""

    @abstractmethod
    def digest(self, path: str) -> str: ...

    @abstractmethod
    def locate(self, path: str) -> str:
        """How a manifest would name it."""

    def lacks(self, message: str, reason: str = "ModelIncomplete") -> Exception:
        """The error for a file or folder that is needed and is not here."""
        return BadInput(reason, message)


@dataclass(frozen=True)
class ModelSource:
    """A folder or a single file. Nothing is downloaded until a method needs it."""

    name: str  # as the user wrote it, for messages
    repository: Repository
    path: str = ""

    @property
    def revision(self) -> str | None:
        return self.repository.revision

    @property
    def location(self) -> str:
        return self.repository.locate(self.path)

    @property
    def is_file(self) -> bool:
        return self.repository.is_file(self.path)

    @property
    def variant(self) -> str | None:
        """Such as `fp16`, for a folder that has its weights only as `*.fp16.safetensors`."""
        return _WEIGHTS[self._weights_name()]

    @property
    def parent(self) -> "ModelSource":
        """The folder that holds this one. A repository's root is its own parent."""
        path = posixpath.dirname(self.path)
        return replace(self, name=f"the folder above {self.name}", path=path)

    def has(self, name: str) -> bool:
        return self.repository.has(self._inside(name))

    def part(self, name: str) -> "ModelSource":
        """A folder or file inside this one, such as a pipeline's `vae`."""
        if not self.has(name):
            raise self.repository.lacks(f"The model {self.name} has no {name}.")
        return replace(self, name=f"{self.name}/{name}", path=self._inside(name))

    def json(self, name: str = "config.json") -> dict[str, Any]:
        file = self.part(name)
        try:
            return json.loads(file.fetch_weights().read_bytes())
        except ValueError as error:
            raise BadInput("ModelInvalid", f"{file.name} is not valid JSON: {error}") from error

    def fetch_settings(self) -> Path:
        """The local folder, with its configuration and tokenizer files but no weights."""
        return self._fetch(self._settings())

    def fetch_weights(self) -> Path:
        """The local file, or the local folder with its settings and one form of its weights."""
        return self._fetch([self.path] if self.is_file else self._settings() + self._weights())

    def fetch_weight_files(self) -> list[Path]:
        files = self._tensor_files()
        root = self.repository.fetch(files)
        return [root / file for file in files]

    def weights_digest(self) -> str:
        """Identifies the weights by content: a copy on a volume matches the hub's original."""
        return self._digest(self._tensor_files())

    def settings_digest(self) -> str:
        """Identifies the files of `fetch_settings` by content."""
        return self._digest(self._settings())

    def _inside(self, name: str) -> str:
        return posixpath.join(self.path, name).rstrip("/")

    def _fetch(self, files: list[str]) -> Path:
        return self.repository.fetch(files) / self.path

    def _digest(self, files: list[str]) -> str:
        return hashlib.sha256(" ".join(map(self.repository.digest, files)).encode()).hexdigest()

    def _settings(self) -> list[str]:
        names = [] if self.is_file else self.repository.files_in(self.path)
        files = [
            self._inside(name)
            for name in names
            if name.endswith(_SETTINGS_SUFFIXES) and ".index." not in name and name[0] != "."
        ]
        if not files:
            message = f"{self.name} is not a model folder: it has no config.json or tokenizer."
            raise self.repository.lacks(message)
        return files

    def _tensor_files(self) -> list[str]:
        files = [self.path] if self.is_file else self._weights()
        return [file for file in files if not file.endswith(".json")]

    def _weights_name(self) -> str:
        if name := next(filter(self.has, _WEIGHTS), None):
            return name
        message = (
            f"The model {self.name} has no weights: it needs a file such as model.safetensors."
        )
        raise self.repository.lacks(message)

    def _weights(self) -> list[str]:
        name = self._weights_name()
        shards = set(self.json(name)["weight_map"].values()) if name.endswith(".json") else ()
        return [self.part(file).path for file in [name, *sorted(shards)]]
