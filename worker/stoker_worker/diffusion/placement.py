"""Puts a denoiser on its device, as small and as fast as the job asks."""

from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stoker_api.diffusion import FrozenBase
from stoker_worker.diffusion.denoisers import Denoisers

_aten = torch.ops.aten
# Attention is most of a long sequence's cost, and its output is small: it is never recomputed.
_KEEP_ATTENTION = partial(
    create_selective_checkpoint_contexts,
    [
        _aten._scaled_dot_product_cudnn_attention.default,
        _aten._scaled_dot_product_flash_attention.default,
        _aten._scaled_dot_product_efficient_attention.default,
        _aten._scaled_dot_product_flash_attention_for_cpu.default,
    ],
)
_MOST_GRAPHS = 32  # for each function: kinds of block, with static and then dynamic shapes


class Recompute(Enum):
    """What the backward pass computes again, in place of keeping it. Each saves more memory."""

    NOTHING = 0
    ALL_BUT_ATTENTION = 1  # only in compiled blocks; others recompute everything
    EVERYTHING = 2


def place(denoisers: Denoisers, base: FrozenBase, dtype: torch.dtype, device: torch.device) -> None:
    """Layer by layer, so that the device never holds more than it will in the end."""
    from accelerate import cpu_offload
    from diffusers.hooks import apply_layerwise_casting_hook

    frozen = [
        layer
        for block in denoisers.blocks()
        for name, layer in block.named_modules()
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad and "lora_" not in name
    ]
    for layer in frozen:
        if base.precision == "fp8":
            apply_layerwise_casting_hook(layer.to(device), torch.float8_e4m3fn, dtype, False)
        if base.offload:
            weights = {name: tensor.cpu() for name, tensor in layer.state_dict().items()}
            if device.type == "cuda":
                weights = {name: tensor.pin_memory() for name, tensor in weights.items()}
            cpu_offload(layer, device, state_dict=weights)
    for tensor in [*denoisers.model.parameters(), *denoisers.model.buffers()]:
        if not tensor.is_meta:  # as an offloaded layer's are
            tensor.data = tensor.to(device)


def shrinks(base: FrozenBase) -> bool:
    """Such layers exist in full only while they run, unless a backward pass holds on to them."""
    return base.precision == "fp8" or base.offload


def arrange_passes(denoisers: Denoisers, recompute: Recompute, compiled: bool) -> None:
    """Compile one block for all its copies: minutes sooner than the whole model, and as fast."""
    if not compiled:
        if recompute != Recompute.NOTHING:
            # Stopping early would skip the hook that shrinks a block's last layer again.
            whole = partial(checkpoint, use_reentrant=False, early_stop=False)
            for model in denoisers.by_name.values():
                model.enable_gradient_checkpointing(whole)
        return
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    torch._dynamo.config.suppress_errors = True  # without a C compiler, warn and run as it is
    run = torch.compile(_run_block)
    for block in denoisers.blocks():
        # As the forward method, it runs inside the hooks that FSDP2 adds.
        block.forward = partial(run, type(block).forward, block, recompute)


def _run_block(
    method: Any, block: nn.Module, recompute: Recompute, *args: Any, **kwargs: Any
) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return method(block, *args, **kwargs)

    if recompute is Recompute.NOTHING:
        return forward(*args, **kwargs)
    if recompute is Recompute.EVERYTHING:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=_KEEP_ATTENTION, **kwargs)
