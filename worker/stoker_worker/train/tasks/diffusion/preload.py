"""What the task imports lazily. The agent imports it once, so that a restart need not."""

import importlib

for module in (
    "stoker_worker.train.tasks.diffusion.task",
    "torch._dynamo",
    "peft",
    "diffusers.models.autoencoders",
    "diffusers.models.transformers",
    "diffusers.models.unets",
    "diffusers.pipelines.pipeline_utils",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.clip.modeling_clip",
    "transformers.models.t5.modeling_t5",
    "transformers.models.umt5.modeling_umt5",
):
    importlib.import_module(module)
