"""Evaluates on the validation pairs: each once, shared among the ranks."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from stoker_worker.train.checkpoint.format import step_name
from stoker_worker.train.samples import add_sample
from stoker_worker.train.task import Context, Scores
from stoker_worker.train.tasks.seq2seq import t5_greedy
from stoker_worker.train.tasks.seq2seq.pairs import Examples
from stoker_worker.train.tasks.seq2seq.scores import Scorer
from stoker_worker.train.tasks.seq2seq.t5 import UnpaddedT5


class Validation:
    def __init__(self, context: Context, examples: Examples, tokenizer: Any, limit: int) -> None:
        """`limit` is the longest target that the model can write."""
        self._context, self._pairs, self._examples = context, examples.pairs, examples
        self._tokenizer = tokenizer
        self._spec = spec = context.spec.evaluation
        self._generates = spec.generate or spec.metric not in (None, "loss")
        longest = int(examples.targets.lengths.max())
        self._max_new_tokens = min(spec.max_new_tokens or math.ceil(1.25 * longest) + 2, limit)
        self._is_models_limit = self._max_new_tokens == limit
        self._unsaved: list[int] = []  # steps
        self._scoring = ThreadPoolExecutor(1, "scoring")
        self._scorer = Scorer() if self._generates and context.process.is_leader else None

    def run(self, model: Any, forward: Any, step: int, budget: int) -> Scores | Future[Scores]:
        examples, group = self._examples, self._context.group
        loss = torch.zeros((), dtype=torch.float64, device=self._context.process.device)
        written: dict[int, list[int]] = {}
        is_greedy_t5 = isinstance(forward, UnpaddedT5) and self._spec.beams == 1
        generate: Callable[..., list[list[int]]] = (
            t5_greedy.generate if is_greedy_t5 and t5_greedy.is_plain(model) else self._generate
        )
        for batch, counts in group.rounds(list(self._batches(budget))):
            sides = examples.sources, examples.targets
            inputs = forward.collate(*([side[index] for index in batch] for side in sides))
            with self._context.autocast():
                batch_loss, encoded = forward.loss(inputs)
                tokens = generate(model, *encoded, self._max_new_tokens) if self._generates else []
            if counts:
                loss += batch_loss
                written.update(zip(batch, tokens, strict=False))
        shares = group.gather((loss.item(), written))
        scores = {"loss": sum(share for share, _ in shares) / int(examples.targets.lengths.sum())}
        if not self._scorer:
            return scores
        written = {index: tokens for _, share in shares for index, tokens in share.items()}
        in_order = [written[index] for index in range(len(examples))]
        self._note_cut_texts(model, step, in_order)
        return self._scoring.submit(self._score, step, scores, in_order)

    def close(self) -> None:
        self._scoring.shutdown(wait=False, cancel_futures=True)
        if self._scorer:
            self._scorer.close()

    def _batches(self, budget: int) -> Iterator[list[int]]:
        """Like lengths together, since generation lasts as long as a batch's longest text."""
        sources, targets = self._examples.sources.lengths, self._examples.targets.lengths
        # Without a backward pass, twice the tokens fit with ease.
        budget = 2 * budget // (self._spec.beams if self._generates else 1)
        rows = math.ceil(len(sources) / self._context.group.size)
        batch: list[int] = []
        source = target = 0
        for index in np.argsort(sources + 3 * targets, kind="stable").tolist():
            source, target = max(source, sources[index]), max(target, targets[index])
            if batch and (len(batch) == rows or (len(batch) + 1) * (source + target) > budget):
                yield batch
                batch, source, target = [], sources[index], targets[index]
            batch.append(index)
        yield batch

    def _generate(
        self, model: Any, states: torch.Tensor, mask: torch.Tensor, limit: int
    ) -> list[list[int]]:
        sequences = model.generate(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            attention_mask=mask,
            num_beams=self._spec.beams,
            do_sample=False,
            min_length=0,
            max_new_tokens=limit,
            use_cache=True,
            synced_gpus=self._context.sharded,  # a rank that has finished keeps calling the model
        )
        return sequences[:, 1:].tolist()

    def _note_cut_texts(self, model: Any, step: int, written: Sequence[list[int]]) -> None:
        most = self._max_new_tokens
        # BART and its kin end a text themselves, at the last place that it may have.
        free = most - (model.generation_config.forced_eos_token_id is not None)
        if cut := sum(self._tokenizer.eos_token_id not in tokens[:free] for tokens in written):
            cause = "the model's positions" if self._is_models_limit else "evaluation.maxNewTokens"
            self._context.process.note(
                "cut predictions",
                f"{cut} of {len(written)} texts of step {step} were cut at {most} tokens, by "
                f"{cause}, and scored so.",
            )

    def _score(self, step: int, scores: Scores, written: Sequence[list[int]]) -> Scores:
        assert self._scorer and self._context.spec.seq2seq
        # Models pad their vocabularies with ids that no tokenizer knows, and may write those.
        known = len(self._tokenizer)
        texts = self._tokenizer.batch_decode(
            [[token for token in tokens if token < known] for tokens in written],
            skip_special_tokens=True,
        )
        self._save(step, texts)
        language = self._context.spec.seq2seq.target_language or ""
        return scores | self._scorer(texts, [pair.target for pair in self._pairs], language)

    def _save(self, step: int, texts: list[str]) -> None:
        rows = (p.to_dict() | {"prediction": t} for p, t in zip(self._pairs, texts, strict=True))
        data = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        try:
            add_sample(self._context.output, f"{step_name(step)}.jsonl", data)
        except OSError as error:
            self._unsaved.append(step)
            earlier = f" and of {len(self._unsaved) - 1} before it" * (len(self._unsaved) > 1)
            cause = error.strerror or str(error)[:200]
            text = f"The predictions of step {step}{earlier} were not saved: {cause}."
            self._context.process.note("unsaved predictions", text)
