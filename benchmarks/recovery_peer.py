"""What an Indexed Job runs under torchrun: a plain DDP loop that checkpoints and resumes."""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

name, pairs, checkpoint = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
rank = int(os.environ["RANK"])
print(f"Rank {rank} is process {os.getpid()}", flush=True)
torch.distributed.init_process_group("gloo")
tokenizer = AutoTokenizer.from_pretrained(name)
model = torch.nn.parallel.DistributedDataParallel(AutoModelForSeq2SeqLM.from_pretrained(name))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
rows = [json.loads(line) for line in pairs.read_text().splitlines()]
first = 1
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"] + 1
    print(f"Resumed from the checkpoint of step {saved['step']}", flush=True)

for step in itertools.count(first):
    mine = [rows[(8 * step + 4 * rank + offset) % len(rows)] for offset in range(4)]
    sources, targets = ([row[column] for row in mine] for column in ("source", "target"))
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and step == first:
        print(f"Step {step} of many", flush=True)
    if rank == 0 and step % 50 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, checkpoint.with_suffix(".partial"))
        checkpoint.with_suffix(".partial").replace(checkpoint)
        print(f"Saved step {step}", flush=True)
