"""What a run would do, found without loading weights or writing anything."""

import random
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from stoker_api.encode import EncodeJobSpec
from stoker_api.protocol import BadInput
from stoker_worker.dataset.index import Part, Record, Row
from stoker_worker.dataset.overview import Overview
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.encode.captioner import captioning_model
from stoker_worker.encode.masks import mask_request
from stoker_worker.encode.plan.inventory import Inventory
from stoker_worker.encode.plan.plan import Plan
from stoker_worker.encode.recipe import Recipe
from stoker_worker.encode.revision import same_pixels, unchanged_streams
from stoker_worker.encode.streams import common_requests
from stoker_worker.media.pool import DecoderPool
from stoker_worker.media.request import Cut
from stoker_worker.runtime.device import usable_cores
from stoker_worker.sources.captions import caption_of, variants_of
from stoker_worker.sources.sample import Excluded, Sample, ask_decoder
from stoker_worker.sources.scan import open_source
from stoker_worker.storage import open_store
from stoker_worker.weights.hub import Hub

_NO_JOB = "-"


def forecast(spec: EncodeJobSpec, probes: int) -> dict[str, Any]:
    """Opens at most `probes` samples, drawn at random, and scales what it finds to the rest."""
    open_source(spec.source)
    recipe = Recipe(spec, Encoder(spec.model, Hub()))
    if options := spec.source.caption.generate:
        captioning_model(options, Hub())
    plan = Plan(recipe, Inventory(open_store(spec.output.path)), _NO_JOB, lambda: None)
    totals = _Totals(recipe)
    for part in map(Part.decode, plan.settled()):
        totals.size += sum(file.size for file in part.files.values())
        for record in part.records:
            totals.overview.add(record)
    unchanged = totals.add_planned(plan, probes)
    skipped, failed = totals.overview.count("skipped"), totals.overview.count("failed")
    reuse = plan.tally["reused"] + unchanged + round(totals.confirmed)
    encode = max(0, plan.total - reuse - skipped - failed)
    return {
        "layout": plan.findings.layout,
        "source": plan.findings.sentences(spec.source),
        "samples": plan.total,
        "encode": encode,
        "reuse": reuse,
        "skipped": skipped,
        "failed": failed,
        "partlyReused": min(round(totals.partly), encode),
        "removedRows": plan.removed_rows + round(totals.lost_rows),
        "opened": min(probes, len(plan) - unchanged),
        "estimated": len(plan) - unchanged > probes,
        "streams": list(filter(None, recipe.streams)),
        "bytes": round(totals.size),
        **totals.overview.to_dict(),
        "ignored": dict(plan.ignored.most_common()),
        "refusal": _refusal(plan, round(totals.lost_rows), totals.overview.commonest()),
    }


def _refusal(plan: Plan, lost_rows: int, example: str) -> str | None:
    try:
        plan.check_removals(lost_rows, example)
    except BadInput as error:
        return error.message
    return None


class _Probed(NamedTuple):
    cuts: list[tuple[str, list[Cut]]]  # each stream's, with its file
    caption: str
    kept_streams: int
    keeps_the_rest: bool  # its text and its references


class _Totals:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._source = recipe, open_store(recipe.spec.source.path)
        self.overview, self.size = Overview(), 0.0
        self.confirmed = 0.0  # samples that are decoded again, and turn out as they were
        self.partly = 0.0  # samples that keep some of their latents
        self.lost_rows = 0.0  # of samples that give none any more

    def add_planned(self, plan: Plan, probes: int) -> int:
        """Returns how many are only copied."""
        draws = random.Random(0)
        drawn: list[Sample] = []
        unchanged = changed = 0
        for sample in plan.samples():
            earlier = Record.decode(sample.earlier.record) if sample.earlier else None
            if sample.earlier and earlier and _is_copy(sample, earlier, len(sample.earlier.files)):
                unchanged += 1
                self.overview.add(earlier)
                self._add_size([media.rows for media in earlier.streams.values()], sample.caption)
                continue
            changed += 1
            if len(drawn) < probes:
                drawn.append(sample)
            elif (slot := draws.randrange(changed)) < probes:
                drawn[slot] = sample
        self._probe_all(plan, drawn, changed / max(1, len(drawn)))
        return unchanged

    def _probe_all(self, plan: Plan, samples: list[Sample], weight: float) -> None:
        with (
            DecoderPool(self._recipe.spec.decoding.timeout_seconds) as decoders,
            ThreadPoolExecutor(min(16, usable_cores())) as threads,
        ):
            probes = [threads.submit(self._probe, plan, sample, decoders) for sample in samples]
            for sample, probe in zip(samples, probes, strict=True):
                try:
                    self._add_probed(probe.result(), weight)
                except Excluded as problem:
                    self.overview.add(problem.record(sample.id, "", _NO_JOB), weight)
                    self.lost_rows += weight * plan.at_risk.get(sample.id, 0)

    def _probe(self, plan: Plan, sample: Sample, decoders: DecoderPool) -> _Probed:
        recipe, earlier = self._recipe, sample.earlier and Record.decode(sample.earlier.record)
        caption = caption_of(
            sample, recipe.source.caption, self._source, partial(plan.generated.find, sample)
        )
        files = dict(zip(recipe.streams, sample.files, strict=True))
        cuts: dict[str, list[Cut]] = {stream: [] for stream in files}
        for resolution in recipe.resolutions:
            requests = recipe.requests(self._source, sample, resolution)
            for stream, request in common_requests(requests, files, decoders).items():
                cuts[stream] += ask_decoder(files[stream], partial(decoders.probe, request))
        stored = sample.earlier.files if sample.earlier else {}
        kept = sum(
            len(media.rows) >= len(cuts[stream]) and all(map(same_pixels, media.rows, cuts[stream]))
            for stream, media in unchanged_streams(
                recipe, earlier, files, requests, decoders
            ).items()
            if stream in stored
        )
        by_file = [(files[stream].path, each) for stream, each in cuts.items()]
        for file in sample.references:
            request = recipe.reference_request(self._source, file, by_file[0][1][0], decoders)
            ask_decoder(file, partial(decoders.probe, request))
        if mask := sample.mask:
            mask_request(
                recipe.picture_request(self._source, mask), mask, by_file[0][1][0], decoders
            )
        held = earlier.references if earlier else []
        before = [each.version for each in (*held, earlier and earlier.mask) if each]
        same_references = before == [each.version for each in (*sample.references, mask) if each]
        captions = variants_of(caption, sample, recipe.source.caption)
        same_text = bool(earlier and earlier.text == recipe.text_key(captions, held))
        return _Probed(by_file, caption, kept, same_text and same_references)

    def _add_probed(self, probed: _Probed, weight: float) -> None:
        self.overview.add_rows(probed.cuts, self._recipe.cuts_caption(probed.caption), weight)
        self._add_size((cuts for _, cuts in probed.cuts), probed.caption, weight)
        if probed.kept_streams == len(probed.cuts) and probed.keeps_the_rest:
            self.confirmed += weight
        elif probed.kept_streams:
            self.partly += weight

    def _add_size(
        self, streams: Iterable[Sequence[Row | Cut]], caption: str, weight: float = 1
    ) -> None:
        for rows in streams:
            sizes = (self._recipe.row_bytes(r.frames, r.height, r.width, caption) for r in rows)
            self.size += weight * sum(sizes)


def _is_copy(sample: Sample, earlier: Record, files: int) -> bool:
    """Unchanged, but in one file with a sample that changed."""
    return earlier.stamp == sample.stamp and files == len(earlier.streams)
