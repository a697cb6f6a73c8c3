"""An EncodeJob's process. Rank 0 plans and publishes; every rank encodes."""

import logging
from contextlib import suppress
from itertools import chain
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save

from stoker_api.encode import EncodeJobSpec
from stoker_api.protocol import BadInput, Phase
from stoker_worker.dataset.descriptor import REPORT, read_descriptor
from stoker_worker.dataset.index import Part
from stoker_worker.dataset.overview import describe_ignored
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.encode import generated_captions
from stoker_worker.encode.captioner import Captioner, captioning_model
from stoker_worker.encode.execute.device_queue import DeviceQueue
from stoker_worker.encode.execute.worker import Worker
from stoker_worker.encode.ledger import Ledger, plan_key
from stoker_worker.encode.plan.inventory import Inventory
from stoker_worker.encode.plan.plan import Plan, shard_sizes
from stoker_worker.encode.plan.suspects import Suspects
from stoker_worker.encode.publish.progress import ShardWatcher
from stoker_worker.encode.publish.publish import Publisher, fence_earlier_runs
from stoker_worker.encode.publish.summary import Summary
from stoker_worker.encode.recipe import Recipe
from stoker_worker.runtime.ownership import Ownership
from stoker_worker.runtime.process import Process
from stoker_worker.sources.scan import open_source
from stoker_worker.storage import open_store
from stoker_worker.storage.pins import pinned
from stoker_worker.weights.hub import Hub

log = logging.getLogger(__name__)


def run(spec: EncodeJobSpec, process: Process) -> None:
    output = open_store(spec.output.path)
    spec = spec.model_copy(deep=True)
    spec.source.path = pinned(spec.source.path, output, process.job_uid)
    if spec.source.metadata:
        spec.source.metadata = pinned(spec.source.metadata, output, process.job_uid)
    if process.is_leader:
        open_source(spec.source)  # the commonest mistake is named before anything is written
        with Ownership(output, process) as ownership:
            _Rank(spec, process).lead(ownership)
    else:
        _Rank(spec, process).follow()


class _Rank:
    def __init__(self, spec: EncodeJobSpec, process: Process) -> None:
        self._spec, self._process = spec, process
        self._output = open_store(spec.output.path)
        process.reporter.phase(Phase.PLAN, "Identifying the models")
        hub = Hub(self._output, process)
        self._encoder = Encoder(spec.model, hub, process.device)
        self._recipe = Recipe(spec, self._encoder)
        self._device = DeviceQueue(self._encoder, process, self._recipe)
        self._captioner = None
        if options := spec.source.caption.generate:
            model = captioning_model(options, hub)
            self._captioner = Captioner(options, model, process, self._device.wake)

    def follow(self) -> None:
        self._process.reporter.phase(Phase.WAIT, "Waiting for the plan")
        while not self._output.exists(plan_key(self._process)):
            self._process.pause(0.05 + self._process.world_size / 200)
            self._process.reporter.beat()
        ledger = Ledger(self._output, self._output.read(plan_key(self._process)))
        if ledger.recipe_key != self._recipe.key:
            raise BadInput(
                "ModelsDiffer",
                f"Rank {self._process.rank} finds other weights than rank 0 under the same names. "
                "Give every node the same model files, on a shared volume for example.",
            )
        self._work(ledger)

    def lead(self, ownership: Ownership) -> None:
        plan, ledger = self._plan(ownership)
        with ShardWatcher(plan, ledger, self._process) as progress:
            self._work(ledger)
            if not progress.collect_all():
                ownership.check()
                raise RuntimeError(f"The plan vanished from {self._output.url}")
        lines = [progress.parts[shard] for shard in sorted(progress.parts)]
        summary = self._publish(ownership, plan, ledger, lines)
        log.info("Samples: %s", ", ".join(f"{n} {name}" for name, n in progress.tally.items()))
        self._judge(summary)

    def _work(self, ledger: Ledger) -> None:
        if ledger.sizes:
            models = self._encoder, self._device, self._captioner
            Worker(self._recipe, *models, ledger, self._process).run()

    def _plan(self, ownership: Ownership) -> tuple[Plan, Ledger]:
        process = self._process

        def beat() -> None:
            process.pause(0)
            process.reporter.beat()

        process.reporter.phase(Phase.PLAN, f"Listing {self._spec.source.path}")
        inventory = Inventory(self._output)
        plan = Plan(self._recipe, inventory, process.job_uid, beat, is_owner=True)
        plan.check_removals()
        if plan.findings.is_worth_a_note(self._spec.source):
            process.note("layout", " ".join(plan.findings.sentences(self._spec.source)))
        if plan.ignored:
            process.note("ignored", f"In the source, {describe_ignored(plan.ignored)}.")
        suspects = Suspects(inventory, plan, process)
        fence_earlier_runs(inventory, ownership)
        last = [len(suspects.struck)] if suspects.struck else []
        sample_bytes = self._recipe.typical_sample_bytes()
        sizes = shard_sizes(len(plan) - sum(last), process.world_size, sample_bytes) + last
        log.info("%d samples, of which %d to do in %d shards", plan.total, len(plan), len(sizes))
        key = self._recipe.key
        return plan, Ledger.publish(process, self._output, key, sizes, suspects.samples())

    def _publish(
        self, ownership: Ownership, plan: Plan, ledger: Ledger, lines: list[bytes]
    ) -> Summary:
        summary = Summary()
        for line in chain(plan.settled(), lines):
            summary.add(Part.decode(line))
            self._process.reporter.beat()
        if summary.outcomes.total() != plan.total:
            raise RuntimeError(f"{summary.outcomes.total()} outcomes for {plan.total} samples")
        lost_rows = sum(plan.at_risk.get(record.id, 0) for record in summary.excluded)
        plan.check_removals(lost_rows, summary.overview.commonest())
        has_rows = summary.outcomes["encoded"] > 0
        empty_caption = f"empty-caption-{self._recipe.text_key([''])}.safetensors"
        descriptor = summary.descriptor(
            source=open_store(self._spec.source.path).url,
            recipe=self._recipe.describe()
            | {"caption": self._spec.source.caption.to_dict(), "layout": plan.findings.layout},
            model=self._describe_models(nothing_encoded=not len(plan)),
            key=self._recipe.key,
            streams=self._recipe.streams,
            empty_caption=empty_caption if has_rows else None,
        )
        is_lacking = has_rows and not self._holds_tensors(empty_caption)
        side_files = {empty_caption: self._encode_empty_caption()} if is_lacking else {}
        self._process.reporter.phase(Phase.SAVE, "Publishing the dataset")
        Publisher(ownership, self._process, ledger.run).publish(
            chain(plan.settled(), lines), summary, descriptor, side_files
        )
        for topic, text in summary.overview.notes().items():
            self._process.note(topic, text)
        if generated := summary.generated_captions:
            folder = self._output.locate(generated_captions.FOLDER)
            cure = "Correct any there, and run the job again"
            self._process.note(
                "captions", f"A model captioned {generated:,} samples, in {folder}. {cure}."
            )
        if joined := summary.captions_with_lines:
            self._process.note(
                "lines",
                f"{joined:,} captions have several lines, which are encoded as one text. If each "
                "line is a caption of its own, set source.caption.perLine.",
            )
        if removed := plan.removed_rows + lost_rows:
            why = "their samples left the source, or give no rows any more"
            self._process.note("removed", f"Removed {removed:,} earlier rows: {why}.")
        return summary

    def _describe_models(self, nothing_encoded: bool) -> dict[str, Any]:
        """Describing them would download the weights, which an unchanged rerun has no use for."""
        earlier = read_descriptor(self._output) if nothing_encoded else None
        if earlier and earlier.key == self._recipe.key:
            return earlier.model | {"conditioning": self._encoder.components.conditioning}
        return self._encoder.describe()

    def _holds_tensors(self, key: str) -> bool:
        with suppress(FileNotFoundError, SafetensorError):
            return bool(load(self._output.read(key)))
        return False

    def _encode_empty_caption(self) -> bytes:
        future = self._device.add_caption("")
        while not future.done():
            self._device.step(timeout=0, clips=False)
        return save({name: tensor.to_torch() for name, tensor in future.result().items()})

    def _judge(self, summary: Summary) -> None:
        total, failed = summary.outcomes.total(), summary.outcomes["failed"]
        listed = f"{self._output.locate(REPORT)} lists every cause."
        if not summary.outcomes["encoded"]:
            example = summary.overview.commonest()
            raise BadInput(
                "NothingEncoded", f"None of the {total:,} samples was encoded. {example} {listed}"
            )
        if failed > self._spec.failures_allowed(total):
            example = summary.overview.commonest("failed")
            raise BadInput(
                "TooManyFailures",
                f"{failed:,} of {total:,} samples failed, over maxFailures "
                f"({self._spec.max_failures}); the rest are encoded. {example} {listed} Mend or "
                "remove those files, or raise maxFailures, and run the job again.",
            )
