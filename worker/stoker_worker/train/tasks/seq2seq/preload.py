"""Imports what the task would import lazily, so that a restarted process has it already."""

from transformers import (  # noqa: F401
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    T5ForConditionalGeneration,
    T5Tokenizer,
)

import stoker_worker.train.tasks.seq2seq.task  # noqa: F401
