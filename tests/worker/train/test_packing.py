"""Texts that lie end to end give what each gives alone in the stock model."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from stoker_worker.train.tasks.seq2seq import bart, t5
from stoker_worker.train.tasks.seq2seq.padded import StockModel
from support.seq2seq import save_model

CPU = torch.device("cpu")


def unpadded(model):
    if model.config.model_type in t5.MODEL_TYPES:
        return t5.UnpaddedT5(model, CPU, recompute=False)
    stock = StockModel(model, model.config.pad_token_id, recompute=False)
    return bart.UnpaddedBart(stock, CPU)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("kind", [*t5.MODEL_TYPES, *bart.MODEL_TYPES])
def test_losses_gradients_and_states_match(tmp_path, kind):
    save_model(tmp_path, kind)
    ours, stock = (AutoModelForSeq2SeqLM.from_pretrained(tmp_path).eval() for _ in range(2))
    with torch.no_grad():  # the first weights are so small that attention would hardly matter
        for name, weight in [*ours.named_parameters(), *stock.named_parameters()]:
            weight *= 10 if "_proj.weight" in name else 1
    forward, random = unpadded(ours), np.random.default_rng(0)
    # From a single token, to a text that fills all of BART's 64 positions.
    for rows, longest in [(1, 1), (3, 2), (2, 16), (9, 30), (4, 64)]:
        lengths = [longest, *random.integers(1, longest + 1, rows - 1)]
        sources = [random.integers(2, 13, length) for length in lengths]
        targets = [random.integers(2, 13, length) for length in random.permutation(lengths)]
        loss, encoded = forward.loss(forward.collate(sources, targets))
        expected = 0
        for source, target, states, mask in zip(sources, targets, *encoded, strict=True):
            output = stock(torch.tensor(source)[None], labels=torch.tensor(target)[None])
            expected += output.loss * len(target)
            alone = output.encoder_last_hidden_state[0]
            torch.testing.assert_close(states[mask == 1], alone, atol=1e-4, rtol=1e-4)
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        (loss + expected).backward()
        torch.testing.assert_close(gradients(ours), gradients(stock), atol=1e-3, rtol=1e-3)
