"""What the tests' forkserver imports once, so that each worker process starts at once."""

import importlib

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
    "pyarrow.parquet",
    "sacrebleu",
]

for module in MODULES:
    importlib.import_module(module)
