"""What the tests' forkserver imports once, so that each worker process starts at once."""

import importlib
import os

# As in the agent: asking CUDA itself whether there is a GPU would leave it unusable after a fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

MODULES = [
    "stoker_worker.main",
    "torch.distributed.fsdp",
    "torch._dynamo",
    "transformers.models.t5.modeling_t5",
    "transformers.models.umt5.modeling_umt5",
    "transformers.models.clip.modeling_clip",
    "transformers.models.auto.tokenization_auto",
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
    "diffusers.pipelines.pipeline_utils",
    "peft",
    "stoker_worker.train.run",
    "stoker_worker.train.tasks.diffusion.preload",
    "torch.distributed.tensor",
    "pyarrow.parquet",
    "sacrebleu",
    "stoker_worker.train.tasks.seq2seq.preload",
]

for module in MODULES:
    importlib.import_module(module)
