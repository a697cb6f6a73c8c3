"""What a run would do, found without loading weights or writing anything."""

import random
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from stoker_api.encode import EncodeJobSpec
from stoker_api.protocol import BadInput
from stoker_worker.dataset.index import Part, Record, Row
from stoker_worker.device import usable_cores
from stoker_worker.encode.captions import caption_of
from stoker_worker.encode.files import locate
from stoker_worker.encode.inventory import Inventory
from stoker_worker.encode.overview import Overview
from stoker_worker.encode.pairs import common_cuts
from stoker_worker.encode.plan import Plan
from stoker_worker.encode.prepare import ask_decoder
from stoker_worker.encode.recipe import Recipe
from stoker_worker.encode.sample import Excluded, Sample
from stoker_worker.encode.source import open_source
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.recipe import Cut
from stoker_worker.models.encoder import Encoder
from stoker_worker.models.hub import Hub
from stoker_worker.storage import open_store

_NO_JOB = "-"


def forecast(spec: EncodeJobSpec, probes: int) -> dict[str, Any]:
    """Opens at most `probes` samples, drawn at random, and scales what it finds to the rest."""
    open_source(spec.source)
    recipe = Recipe(spec, Encoder(spec.model, Hub()))
    plan = Plan(recipe, Inventory(open_store(spec.output.path)), _NO_JOB, lambda: None)
    totals = _Totals(recipe)
    for part in map(Part.decode, plan.settled()):
        totals.size += sum(file.size for file in part.files.values())
        for record in part.records:
            totals.overview.add(record)
    unchanged, partly = totals.add_planned(plan, probes)
    skipped, failed = totals.overview.count("skipped"), totals.overview.count("failed")
    reuse = plan.tally["reused"] + unchanged
    encode = max(0, plan.total - reuse - skipped - failed)
    return {
        "samples": plan.total,
        "encode": encode,
        "reuse": reuse,
        "skipped": skipped,
        "failed": failed,
        "partlyReused": min(partly, encode),
        "removedRows": plan.removed_rows,
        "opened": min(probes, len(plan) - unchanged),
        "estimated": len(plan) - unchanged > probes,
        "streams": list(filter(None, recipe.streams)),
        "bytes": round(totals.size),
        **totals.overview.to_dict(),
        "refusal": _refusal(plan),
    }


def _refusal(plan: Plan) -> str | None:
    try:
        plan.check_removals()
    except BadInput as error:
        return error.message
    return None


class _Totals:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._source = recipe, open_store(recipe.spec.source.path)
        self.overview, self.size = Overview(), 0.0

    def add_planned(self, plan: Plan, probes: int) -> tuple[int, int]:
        """Returns how many are only copied, and how many others keep some of their tensors."""
        draws = random.Random(0)
        drawn: list[Sample] = []
        unchanged = partly = changed = 0
        for sample in plan.samples():
            earlier = Record.decode(sample.earlier.record) if sample.earlier else None
            if sample.earlier and earlier and _is_copy(sample, earlier, len(sample.earlier.files)):
                unchanged += 1
                self._add(
                    {s: media.rows for s, media in earlier.streams.items()}, sample.caption, 1
                )
                continue
            partly += earlier is not None and self._keeps_pixels(sample, earlier)
            changed += 1
            if len(drawn) < probes:
                drawn.append(sample)
            elif (slot := draws.randrange(changed)) < probes:
                drawn[slot] = sample
        self._probe_all(drawn, changed / max(1, len(drawn)))
        return unchanged, partly

    def _keeps_pixels(self, sample: Sample, earlier: Record) -> bool:
        kept = {(m.file, m.version) for m in earlier.streams.values() if self._recipe.would_make(m)}
        return any(file in kept for file in sample.files)

    def _probe_all(self, samples: list[Sample], weight: float) -> None:
        with (
            DecoderPool(self._recipe.spec.decoding.timeout_seconds) as decoders,
            ThreadPoolExecutor(min(16, usable_cores())) as threads,
        ):
            probes = [threads.submit(self._probe, sample, decoders) for sample in samples]
            for sample, probe in zip(samples, probes, strict=True):
                try:
                    self._add(*probe.result(), weight)
                except Excluded as problem:
                    self.overview.add(problem.record(sample.id, "", _NO_JOB), weight)

    def _probe(self, sample: Sample, decoders: DecoderPool) -> tuple[dict[str, list[Cut]], str]:
        caption = caption_of(sample, self._recipe.spec.source.caption, self._source)
        probed = {}
        for stream, file in zip(self._recipe.streams, sample.files, strict=True):
            request = self._recipe.request(locate(self._source, file.path), sample.id)
            probed[stream] = ask_decoder(file, partial(decoders.probe, request))
        return common_cuts(probed), caption

    def _add(self, streams: Mapping[str, Sequence[Row | Cut]], caption: str, weight: float) -> None:
        self.overview.add_rows(next(iter(streams.values())), weight)
        for rows in streams.values():
            sizes = (self._recipe.row_bytes(r.frames, r.height, r.width, caption) for r in rows)
            self.size += weight * sum(sizes)


def _is_copy(sample: Sample, earlier: Record, files: int) -> bool:
    """Unchanged, but in one file with a sample that changed."""
    return earlier.stamp == sample.stamp and files == len(earlier.streams)
