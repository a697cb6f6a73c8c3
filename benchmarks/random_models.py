"""Seeded weights for models of any size. The peers use it too, so it imports nothing of Stoker."""

import torch
from accelerate import init_empty_weights

_LARGEST_TENSOR = 32128 * 4096


def random_weights(build, dtype):
    """A model whose matrices are all views of one pool, so that 12 billion cost nothing to draw."""
    with init_empty_weights():
        model = build()
    generator = torch.Generator().manual_seed(0)
    size = min(_LARGEST_TENSOR, max(each.numel() for each in model.parameters()))
    pool = (torch.randn(size, generator=generator) * 0.02).to(dtype)
    in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ()) - {"wo"}
    weights = {}
    for name, tensor in model.state_dict().items():
        if tensor.is_meta and tensor.ndim == 1:
            tensor = torch.full(tensor.shape, float(name.endswith("weight")), dtype=dtype)
        elif tensor.is_meta:
            tensor = pool[: tensor.numel()].view(tensor.shape)
        weights[name] = tensor.float() if in_fp32 & {*name.split(".")} else tensor
    model.load_state_dict(weights, assign=True)
    return model


def random_denoiser(model_class, config, dtype, device):
    """Still on the CPU, but made for `device`."""
    model = random_weights(lambda: model_class(**config), dtype)
    if device.type == "cpu":  # or the weights would all sit in the processor's cache
        model._apply(torch.clone)
    return model
