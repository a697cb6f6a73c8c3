"""Finished samples to Parquet files in staging."""

from dataclasses import replace

from stoker_worker.dataset.index import File, Part, Record, Row, hash_of
from stoker_worker.dataset.parquet import Content, write_rows
from stoker_worker.dataset.tensors import LATENT, MASK, TEXT, caption_prefix, reference_name
from stoker_worker.encode.execute.prepared import Prepared
from stoker_worker.encode.ledger import Ledger, staged_key
from stoker_worker.sources.sample import printable


def stage_part(ledger: Ledger, samples: list[Prepared], job_uid: str) -> Part:
    contents: dict[str, list[Content]] = {}
    records = [_add_rows(prepared, contents, job_uid) for prepared in samples]
    part = Part(ledger.new_part_name(), {}, records)
    for stream, rows in contents.items():
        data = write_rows(rows)
        ledger.output.write(staged_key(stream, part.name), data)
        part.files[stream] = File(len(rows), data.nbytes, hash_of([data]))
    return part


def discard_part(ledger: Ledger, part: Part) -> None:
    for stream in part.files:
        ledger.output.delete(staged_key(stream, part.name))


def _add_rows(prepared: Prepared, contents: dict[str, list[Content]], job_uid: str) -> Record:
    sample = prepared.sample
    if prepared.problem:
        return prepared.problem.record(sample.id, sample.stamp, job_uid)
    texts = [future.result() for future in prepared.texts]
    record = Record(
        id=sample.id,
        stamp=sample.stamp,
        job=prepared.job,
        text=prepared.text_key,
        repeats=sample.repeats,
        caption_file=printable(sample.caption_file),
        caption_is_cut=prepared.caption_is_cut,
        caption_has_lines=len(texts) == 1 and "\n" in prepared.caption,
        caption_is_generated=prepared.caption_is_generated,
        tokens=texts[0][TEXT].shape[0],
        later_tokens=[each[TEXT].shape[0] for each in texts[1:]],
        mask=prepared.mask,
    )
    shared = {caption_prefix(at) + k: v for at, each in enumerate(texts) for k, v in each.items()}
    for at, (reference, tensors) in enumerate(prepared.references):
        latent = shared[reference_name(at)] = tensors.result()[LATENT]
        shaped = replace(reference.rows[0], shape=latent.shape)
        record.references.append(replace(reference, rows=[shaped]))
    for stream, media in prepared.media.items():
        file = contents.setdefault(stream, [])
        rows: list[Row] = []
        for row, future in zip(media.rows, prepared.pixels[stream], strict=True):
            pixels = future.result()
            if prepared.mask:
                pixels = pixels | {MASK: prepared.mask_cells[len(rows)]}
            rows.append(replace(row, at=len(file), shape=pixels[LATENT].shape))
            file.append(Content(sample.id, media.file, prepared.caption, rows[-1], pixels | shared))
        record.streams[stream] = replace(media, rows=rows)
    return record
