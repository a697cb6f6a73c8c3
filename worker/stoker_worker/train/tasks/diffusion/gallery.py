"""Samples the prompts of each evaluation, so that no failure of one can cost the run anything.

.stoker/sampled/<step>/<prompt's key>    names the sample, which is then not made again
.stoker/sampling/<job>/<prompt>/<try>    a try that is under way, or that failed, with its cause
"""

import gc
import logging
from contextlib import suppress
from itertools import groupby

import torch
import xxhash

from stoker_api.protocol import Interrupted, Phase
from stoker_worker.diffusion import sampler
from stoker_worker.diffusion.encoder import Encoder
from stoker_worker.diffusion.objective import Objective
from stoker_worker.diffusion.sampler import PreparedPrompt
from stoker_worker.generate.files import sample_file
from stoker_worker.runtime.device import is_out_of_memory
from stoker_worker.storage import STATE_FOLDER
from stoker_worker.train import memory
from stoker_worker.train.checkpoint.format import step_name
from stoker_worker.train.samples import SAMPLED, add_sample
from stoker_worker.train.task import Context
from stoker_worker.weights import Tensors

log = logging.getLogger(__name__)

_TRIES = 2  # in a row. The first may have died of an eviction, and not of its prompt


class Gallery:
    def __init__(
        self,
        context: Context,
        prompts: list[PreparedPrompt],
        objective: Objective,
        predict: sampler.Predict,
        encoder: Encoder,
    ) -> None:
        self._context, self._group, self._output = context, context.group, context.output
        self._prompts, self._objective = prompts, objective
        self._predict, self._encoder = predict, encoder
        self._tries = self._output.child(f"{STATE_FOLDER}/sampling/{context.process.job_uid}")

    def fill(self, step: int) -> int:
        """On every rank. Makes this step's missing samples, and returns how many it made."""
        process = self._context.process
        process.reporter.phase(Phase.EVALUATE, f"Sampling step {step}")
        missing = self._group.gather(self._missing(step) if process.is_leader else {})[0]
        due = [each for each in self._prompts if missing.get(each.number) == ""]
        failures: dict[int, str] = {}
        try:
            for _, alike in groupby(sorted(due, key=self._passes), self._passes):
                for prompt, counts in self._group.rounds(list(alike)):
                    failures |= self._try(prompt, step, counts)
        finally:
            self._encoder.unload()
        for share in self._group.gather(failures):
            missing |= share
        if failed := {number: cause for number, cause in missing.items() if cause}:
            fields = ", ".join(f"evaluation.prompts[{number}]" for number in sorted(failed)[:4])
            more = f" and {len(failed) - 4} more" * (len(failed) > 4)
            cause = failed[min(failed)]
            process.note("samples", f"Step {step:,} has no sample of {fields}{more}: {cause}.")
        return len(missing) - len(failed)

    def _missing(self, step: int) -> dict[int, str]:
        """Each prompt without a sample, and why it is not tried again, if it is not."""
        missing = {}
        for prompt in self._prompts:
            record = _record(prompt, step)
            if self._output.exists(record) and self._output.exists(
                self._output.read(record).decode()
            ):
                continue
            causes = [
                self._tries.read(e.key).decode() for e in self._tries.list(str(prompt.number))
            ]
            # Under FSDP2 each failure costs a restart, so a known cause is not tried twice.
            is_hopeless = len(causes) >= _TRIES or (self._context.sharded and any(causes))
            missing[prompt.number] = (max(causes) or "its process died") if is_hopeless else ""
        return missing

    def _passes(self, each: PreparedPrompt) -> tuple[int, ...]:
        """Under FSDP2, only prompts that run the same blocks equally often can run side by side."""
        runs_more = self._objective.family.has_reference_blocks and bool(each.prompt.references)
        return (each.prompt.steps, bool(each.negative), runs_more) if self._context.sharded else ()

    def _try(self, prompt: PreparedPrompt, step: int, counts: bool) -> dict[int, str]:
        """Returns the cause of a failure, by the prompt's number."""
        process, latent = self._context.process, None
        key = f"{prompt.number}/{process.attempt}-{step}"
        try:
            if counts:
                self._tries.write(key, b"")
            latent = sampler.denoise(
                prompt, self._objective, self._heed_and_predict, process.device
            )
            if counts:
                self._save(prompt, step, latent)
                self._tries.delete_tree(str(prompt.number))
            return {}
        except Interrupted:
            self._tries.delete(key)
            return {}  # `rounds` raises it again, once every rank has heard
        except Exception as error:
            # Inside FSDP2's collectives, most errors only mean that another rank is gone.
            if self._context.sharded and latent is None and not is_out_of_memory(error):
                raise
            log.exception("Prompt %d could not be sampled", prompt.number)
            cause = _cause(error)
        with suppress(OSError):
            self._tries.write(key, cause.encode())
        if self._context.sharded and latent is None:
            memory.restart(self._context, "SampleFailed", f"Restarting without a prompt: {cause}")
        gc.collect()
        return {prompt.number: cause}

    def _heed_and_predict(
        self, noisy: torch.Tensor, timesteps: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        if self._group.is_stopping():
            raise Interrupted
        self._context.process.reporter.beat()
        return self._predict(noisy, timesteps, given)

    def _save(self, prompt: PreparedPrompt, step: int, latent: torch.Tensor) -> None:
        pixels = self._encoder.decode(self._encoder.normalisation.undo(latent))
        name, content = sample_file(prompt, pixels)
        key = add_sample(self._output, f"{step_name(step)}/{name}", content)
        self._output.write(_record(prompt, step), key.encode())


def _record(prompt: PreparedPrompt, step: int) -> str:
    key = xxhash.xxh3_64_hexdigest(f"{prompt.number} {prompt.prompt.model_dump_json()}".encode())
    return f"{SAMPLED}/{step}/{key}"


def _cause(error: Exception) -> str:
    if is_out_of_memory(error):
        return "the device ran out of memory, so lower its width, height or frames"
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
