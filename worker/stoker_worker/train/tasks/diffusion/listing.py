"""The inventory of a job's datasets, and the files that each of them holds out."""

from collections.abc import Sequence

from stoker_worker.dataset.index import Record
from stoker_worker.diffusion.training_set import TrainingSet
from stoker_worker.storage import Store
from stoker_worker.train.sample_inventory import SampleInventory


def list_samples(
    sources: Sequence[TrainingSet], fraction: float, drawn: set[str], output: Store
) -> tuple[SampleInventory, dict[TrainingSet, set[str]]]:
    """`drawn` are the ids that a new run would hold out."""
    listed = [(source, sample) for source in sources for sample in _samples_of(source)]
    inventory = SampleInventory.of((sample for _, sample in listed), names_are_files=True)
    if fraction:
        is_drawn = [name in drawn for name in inventory.names]
        inventory = inventory.holding_share(fraction, is_drawn, output)
    held: dict[TrainingSet, set[str]] = {source: set() for source in sources}
    for at in inventory.held.nonzero()[0]:
        held[listed[at][0]].add(inventory.names[at])
    return inventory, held


def _samples_of(source: TrainingSet) -> list[tuple[str, str, str]]:
    records = (record for part in source.dataset.parts() for record in part.records)
    return sorted(_entry(record) for record in records if record.streams)


def _entry(record: Record) -> tuple[str, str, str]:
    media = [each for _, each in sorted(record.streams.items())]
    origin = " ".join(each.hash for each in media)
    keys = [each.key for each in (*media, *record.references, record.mask) if each]
    return record.id, origin, " ".join([record.id, origin, record.text, str(record.repeats), *keys])
