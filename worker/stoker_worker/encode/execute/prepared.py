"""A sample on its way through a worker: what is known of it, and futures of its tensors."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker_worker.dataset.index import Media
from stoker_worker.dataset.parquet import StoredTensor, StoredTensors
from stoker_worker.sources.sample import Excluded, Sample


class PreparedReference(NamedTuple):
    media: Media
    tensors: Future[StoredTensors]  # of which only the latent is stored


@dataclass(eq=False)
class Prepared:
    sample: Sample
    job: str = ""  # the earlier job's uid, as long as nothing is encoded anew
    caption: str = ""
    caption_is_cut: bool = False
    caption_is_generated: bool = False
    text_key: str = ""
    texts: list[Future[StoredTensors]] = field(default_factory=list)  # one for each caption
    media: dict[str, Media] = field(default_factory=dict)
    pixels: dict[str, list[Future[StoredTensors]]] = field(default_factory=dict)
    references: list[PreparedReference] = field(default_factory=list)
    mask: Media | None = None
    mask_cells: list[StoredTensor] = field(default_factory=list)  # for each row of a stream
    problem: Excluded | None = None
    decode_seconds: float = 0.0

    @property
    def pixel_futures(self) -> list[Future[StoredTensors]]:
        own = [future for futures in list(self.pixels.values()) for future in list(futures)]
        return own + [each.tensors for each in list(self.references)]

    def cancel(self) -> None:
        for future in self.pixel_futures:
            future.cancel()

    def conclude(self) -> None:
        """Once every future is done: one clip's failure is the whole sample's."""
        outcomes = [(media.file, f) for s, media in self.media.items() for f in self.pixels[s]]
        outcomes += [(each.media.file, each.tensors) for each in self.references]
        outcomes += [(self.sample.files[0].path, each) for each in self.texts]
        for file, future in outcomes:
            if self.problem is None and (error := future.exception()):
                self.problem = Excluded("failed", file, str(error))
