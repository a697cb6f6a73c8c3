"""Puts a denoiser on its device, as small and as fast as the job asks."""

from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from stoker_api.diffusion import FrozenBase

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


def blocks_of(model: Any) -> list[nn.Module]:
    names = model._repeated_blocks or ["BasicTransformerBlock"]
    return [module for module in model.modules() if type(module).__name__ in names]


def place(model: Any, base: FrozenBase, dtype: torch.dtype, device: torch.device) -> None:
    """Layer by layer, so that the device never holds more than it will in the end."""
    from accelerate import cpu_offload
    from diffusers.hooks import apply_layerwise_casting_hook

    layers = [layer for block in blocks_of(model) for layer in block.modules()]
    frozen = [
        each for each in layers if isinstance(each, nn.Linear) and not each.weight.requires_grad
    ]
    for layer in frozen:
        if base.precision == "fp8":
            apply_layerwise_casting_hook(layer.to(device), torch.float8_e4m3fn, dtype, False)
        if base.offload:
            weights = {name: tensor.cpu() for name, tensor in layer.state_dict().items()}
            if device.type == "cuda":
                weights = {name: tensor.pin_memory() for name, tensor in weights.items()}
            cpu_offload(layer, device, state_dict=weights)
    model._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(device))


def unify_gradient_layouts(model: Any) -> None:
    """cuDNN's attention keeps one backward plan for a shape, made for the first gradient's strides.

    Flux's single blocks hand it a slice of a wider gradient, and its double blocks a dense one,
    which it would then read out of bounds (seen with torch 2.11 on an H100).
    """
    for block in getattr(model, "single_transformer_blocks", ()):
        block.attn.register_forward_hook(_with_dense_gradient)


def _with_dense_gradient(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return _dense_copy(output)


@torch.library.custom_op("stoker::dense_copy", mutates_args=())
def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """An operator of its own, since the compiler would drop a plain copy."""
    return tensor.clone(memory_format=torch.contiguous_format)


_dense_copy.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
_dense_copy.register_autograd(lambda _, gradient: _dense_copy(gradient))


def shrinks(base: FrozenBase) -> bool:
    """Such layers exist in full only while they run, unless a backward pass holds on to them."""
    return base.precision == "fp8" or base.offload


def arrange_passes(model: Any, recompute: Recompute, compiled: bool) -> None:
    """Compile one block for all its copies: minutes sooner than the whole model, and as fast."""
    if not compiled:
        if recompute != Recompute.NOTHING:
            # Stopping early would skip the hook that shrinks a block's last layer again.
            whole = partial(checkpoint, use_reentrant=False, early_stop=False)
            model.enable_gradient_checkpointing(whole)
        return
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    torch._dynamo.config.suppress_errors = True  # without a C compiler, warn and run as it is
    run = torch.compile(_run_block)
    for block in blocks_of(model):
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
