"""An ordinary Hugging Face Trainer script. It knows nothing of Stoker."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint


@dataclass
class Inputs:
    model: str
    pairs: Path  # JSON Lines with `source` and `target`


inputs, arguments = HfArgumentParser([Inputs, TrainingArguments]).parse_args_into_dataclasses()
tokenizer = AutoTokenizer.from_pretrained(inputs.model)
rows = map(json.loads, inputs.pairs.read_text(encoding="utf-8").splitlines())
examples = [tokenizer(row["source"], text_target=row["target"], truncation=True) for row in rows]
held_out = len(examples) // 10
trainer = Trainer(
    model=AutoModelForSeq2SeqLM.from_pretrained(inputs.model),
    args=arguments,
    train_dataset=examples[held_out:],
    eval_dataset=examples[:held_out],
    data_collator=DataCollatorForSeq2Seq(tokenizer),
)
# After a restart, go on from the last checkpoint.
Path(arguments.output_dir).mkdir(parents=True, exist_ok=True)
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
print(trainer.evaluate())
trainer.save_model()
