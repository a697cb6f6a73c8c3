"""Tiny models of the real classes, and their weights as published single files name them.

A file cannot state a head's width or a rotary base, so those are the published models'. The
configs are written as in those models' own config.json.
"""

import re

import diffusers
import torch
import transformers

from stoker_worker.weights.hub import Hub
from stoker_worker.weights.network import Network
from support.pipelines import original_image_vae, save_tensors

VOCABULARY = 64
# Qwen's own ids lie beyond a tiny vocabulary, and a file's config cannot name others.
QWEN_TOKENS = {"vision_start": 151652, "vision_end": 151653, "image": 151655}
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 48}
_TEXT |= {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
_TOWER = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
_QWEN_TOWER = {"hidden_size": 64, "intermediate_size": 16, "num_heads": 16, "out_hidden_size": 256}


def seeded(build, seed=0):
    """Every weight is random, so that a swap of two norms or biases shows."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = build()
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.add_(0.05 * torch.rand_like(tensor) - 0.025)
    return model.eval()


def tiny_language_model(class_name, seed=0, **text):
    model_class = getattr(transformers, class_name)
    config = _LANGUAGE_CONFIGS[model_class.config_class.model_type](_TEXT | text)
    return seeded(lambda: model_class(model_class.config_class(**config)), seed)


def _qwen3(text):
    return text | {"head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 1000000}


def _qwen2_5_vl(text):
    rope = {"type": "mrope", "mrope_section": [16, 24, 24]}
    tower = {"depth": 8, "fullatt_block_indexes": [7, 15, 23, 31], "tokens_per_second": 2}
    return text | {
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "rope_scaling": rope,
        "vision_config": _QWEN_TOWER | tower,
    }


def _qwen3_vl(text):
    rope = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    tower = {"depth": 24, "deepstack_visual_indexes": [5, 11, 17], "num_position_embeddings": 16}
    return {
        "text_config": _qwen3(text) | {"rope_theta": 5000000, "rope_scaling": rope},
        "vision_config": _QWEN_TOWER | tower,
        "tie_word_embeddings": True,
    }


def _mistral3(text):
    own = {"model_type": "mistral", "head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
    return {
        "text_config": text | own | {"rope_theta": 1000000000.0},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 16},
        "tie_word_embeddings": False,
    }


def _gemma3(text):
    own = {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    return {
        "text_config": text | own | {"num_hidden_layers": 7},  # the sixth attends to everything
        "vision_config": _TOWER | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    }


_LANGUAGE_CONFIGS = {
    "qwen3": _qwen3,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "mistral3": _mistral3,
    "gemma3": _gemma3,
}


def comfy_language_model(model):
    """Under the names by which ComfyUI recognises each model, with what else its files carry."""
    body = getattr(model, "model", model)
    parts = {"model": getattr(body, "language_model", body)}
    extra = {}
    match model.config.model_type:
        case "qwen2_5_vl":
            parts |= {"visual": body.visual, "lm_head": model.lm_head}
        case "qwen3_vl":
            parts = {"model.language_model": body.language_model, "model.visual": body.visual}
        case "mistral3":
            extra = {"tekken_model": torch.zeros(9, dtype=torch.uint8)}
        case "gemma3":
            parts["vision_model"] = body.vision_tower
            parts["multi_modal_projector"] = body.multi_modal_projector
            extra = {"spiece_model": torch.zeros(9, dtype=torch.uint8)}
    for prefix, part in parts.items():
        extra |= part.state_dict(prefix=f"{prefix}.")
    return extra


def pruned(tensors, layers):
    """Without the later layers and the final norm, as ComfyUI's file for FLUX.2 is."""
    found = {key: re.search(r"model\.layers\.(\d+)", key) for key in tensors}
    return {
        key: tensor
        for key, tensor in tensors.items()
        if not key.endswith("model.norm.weight")
        and not (found[key] and int(found[key][1]) >= layers)
    }


def prefixed(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def in_file(class_name, tensors, folder, stem="model"):
    file = save_tensors(tensors, folder / f"{stem}.safetensors")
    return Network(class_name, Hub().locate(file))


def in_folder(class_name, model, folder):
    model.save_pretrained(folder / "saved", max_shard_size="2MB")
    return Network(class_name, Hub().locate(str(folder / "saved")))


def tiny_clip(class_name, layers=2, activation="quick_gelu", seed=0):
    """With heads of 64, as every published size has."""
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 32}
    tokens = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513}
    config = transformers.CLIPTextConfig(
        num_hidden_layers=layers, hidden_act=activation, projection_dim=128, **sizes, **tokens
    )
    return seeded(lambda: getattr(transformers, class_name)(config), seed)


def hugging_face_clip(model):
    """As transformers 4 named it, with the positions that merging tools turn into floats."""
    tensors = getattr(model, "text_model", model).state_dict(prefix="text_model.")
    tensors["text_model.embeddings.position_ids"] = torch.arange(77.0)[None] * 0.9999
    if hasattr(model, "text_projection"):
        tensors["text_projection.weight"] = model.text_projection.weight.data
    return tensors


def open_clip(model):
    text = getattr(model, "text_model", model)
    tensors = {
        "token_embedding.weight": text.embeddings.token_embedding.weight.data,
        "positional_embedding": text.embeddings.position_embedding.weight.data,
        "text_projection": torch.eye(text.config.hidden_size),
        "logit_scale": torch.ones(()),
        **text.final_layer_norm.state_dict(prefix="ln_final."),
    }
    if hasattr(model, "text_projection"):
        tensors["text_projection"] = model.text_projection.weight.data.T
    for index, layer in enumerate(text.encoder.layers):
        block, attention = f"transformer.resblocks.{index}", layer.self_attn
        parts = {"ln_1": layer.layer_norm1, "ln_2": layer.layer_norm2, "mlp.c_fc": layer.mlp.fc1}
        parts |= {"mlp.c_proj": layer.mlp.fc2, "attn.out_proj": attention.out_proj}
        for name, part in parts.items():
            tensors |= part.state_dict(prefix=f"{block}.{name}.")
        for kind in ("weight", "bias"):
            three = (attention.q_proj, attention.k_proj, attention.v_proj)
            fused = torch.cat([getattr(each, kind).data for each in three])
            tensors[f"{block}.attn.in_proj_{kind}"] = fused
    return tensors


def original_wan_vae(vae):
    """Wan's own modules are lists, so its names are places. Wan2.2 has a list for each stage."""
    tensors = vae.quant_conv.state_dict(prefix="conv1.")
    tensors |= vae.post_quant_conv.state_dict(prefix="conv2.")

    def add(name, module):
        if isinstance(module, list):
            for place, each in enumerate(module):
                add(f"{name}.{place}", each)
        elif hasattr(module, "conv_shortcut"):
            layers = [module.norm1, None, module.conv1, module.norm2, None, None, module.conv2]
            add(f"{name}.residual", layers)
            add(f"{name}.shortcut", module.conv_shortcut)
        elif module is not None:
            tensors.update(module.state_dict(prefix=f"{name}."))

    for name, way in [("encoder", "down"), ("decoder", "up")]:
        half = getattr(vae, name)
        middle = half.mid_block
        add(f"{name}.conv1", half.conv_in)
        add(f"{name}.middle", [middle.resnets[0], middle.attentions[0], middle.resnets[1]])
        add(f"{name}.head", [half.norm_out, None, half.conv_out])
        blocks = list(getattr(half, f"{way}_blocks"))
        if vae.config.get("is_residual"):
            for index, stage in enumerate(blocks):
                layers = [*stage.resnets, getattr(stage, f"{way}sampler")]
                add(f"{name}.{way}samples.{index}.{way}samples", layers)
        elif way == "up":
            layers = [
                each for stage in blocks for each in (*stage.resnets, *(stage.upsamplers or ()))
            ]
            add(f"{name}.upsamples", layers)
        else:
            add(f"{name}.downsamples", blocks)
    return tensors


def original_flux2_vae(vae):
    moved = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    tensors = original_image_vae(vae)
    return {moved.get(key.partition(".")[0], "") + key: each for key, each in tensors.items()}


def tiny_ltx2_vae(version, seed=0):
    """The published model of each version, narrower and shallower."""
    config = {"latent_channels": 8, "layers_per_block": (1, 2, 1, 1, 2), "decoder_causal": False}
    if version == "2.0":
        config |= {
            "block_out_channels": (16, 32, 64, 128),
            "decoder_block_out_channels": (16, 32, 64),
            "decoder_layers_per_block": (1, 2, 1, 3),
        }
    else:
        config |= {
            "block_out_channels": (16, 32, 64, 64),
            "decoder_block_out_channels": (16, 32, 32, 64),
            "decoder_layers_per_block": (1, 2, 1, 1, 3),
            "decoder_spatio_temporal_scaling": True,
            "decoder_inject_noise": False,
            "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
            "upsample_residual": False,
            "upsample_factor": (2, 2, 1, 2),
            "decoder_spatial_padding_mode": "zeros",
        }
    return seeded(lambda: diffusers.AutoencoderKLLTX2Video(**config), seed)


def original_ltx2_vae(vae):
    """Each half is one list, in which groups of blocks alternate with resamplers."""
    statistics = {"mean-of-means": vae.latents_mean, "std-of-means": vae.latents_std}
    for unused in ("channel", "mean-of-stds", "mean-of-stds_over_std-of-means"):
        statistics[unused] = torch.ones(len(vae.latents_mean))
    tensors = prefixed("per_channel_statistics.", statistics)
    encoder, decoder = vae.encoder, vae.decoder
    down = [each for stage in encoder.down_blocks for each in (stage, *stage.downsamplers)]
    up = [each for stage in decoder.up_blocks for each in (*stage.upsamplers, stage)]
    for name, blocks in [
        ("encoder.down_blocks", [*down, encoder.mid_block]),
        ("decoder.up_blocks", [decoder.mid_block, *up]),
    ]:
        for place, block in enumerate(blocks):
            if hasattr(block, "resnets"):
                tensors |= block.resnets.state_dict(prefix=f"{name}.{place}.res_blocks.")
            else:
                tensors |= block.state_dict(prefix=f"{name}.{place}.")
    ends = r"(en|de)coder\.conv_(in|out)"
    return tensors | {key: each for key, each in vae.state_dict().items() if re.match(ends, key)}
