"""Tiny seeded diffusers pipelines of the real classes, built without the network."""

import json
import re
import string

import diffusers
import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

FAMILIES = ["wan", "pixart", "sd", "sdxl", "flux"]
# Wan's conditioned models: the first frame (I2V), and the first and last frames (FLF2V).
KINDS = [*FAMILIES, "wan-i2v", "wan-flf"]
TEXT_WIDTH = 32
CLIP_TOKENS = 17  # of the vision model: 4 x 4 patches and the class token


def tiny_pipeline(kind, seed=0):
    """Every VAE shrinks by 8 in space, and Wan's by 4 in time, as the real ones do."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        pipeline = _wan(kind) if kind.startswith("wan") else _BUILDERS[kind]()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def save_pipeline(kind, folder, seed=0):
    """Returns the folder as text, for a manifest's `model.path` or `diffusion.model`."""
    tiny_pipeline(kind, seed).save_pretrained(folder)
    return str(folder)


def save_wan_originals(pipeline, folder):
    """A Wan pipeline's parts as Wan publishes them. Returns a manifest's `model`."""
    folder.mkdir(parents=True, exist_ok=True)
    model = {
        "family": "wan",
        "vae": str(folder / "Wan2.1_VAE.pth"),
        "textEncoder": str(folder / "models_t5_umt5-xxl-enc-bf16.pth"),
        "tokenizer": str(folder / "tokenizer"),
    }
    torch.save(renamed(pipeline.vae.state_dict(), _WAN_VAE_NAMES), model["vae"])
    torch.save(renamed(pipeline.text_encoder.state_dict(), _UMT5_NAMES), model["textEncoder"])
    pipeline.tokenizer.save_pretrained(model["tokenizer"])
    return model


def original_unet(unet):
    """A tiny U-Net's weights as Stable Diffusion's checkpoints name them."""
    weights = renamed(unet.state_dict(), _UNET_NAMES)
    return {f"model.diffusion_model.{key}": tensor for key, tensor in weights.items()}


def original_image_vae(vae):
    last = len(vae.config.block_out_channels) - 1
    names = [(r"up_blocks\.(\d)", lambda m: f"up.{last - int(m[1])}"), *_IMAGE_VAE_NAMES]
    weights = renamed(vae.state_dict(), names)
    return {key: each[..., None, None] if each.ndim == 2 else each for key, each in weights.items()}


def plain_image_vae():
    """With the default number of groups in its norms, which a single file cannot state."""
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[32, 64],
    )


def t5_tokenizer():
    """One token for each character."""
    characters = "▁" + string.ascii_letters + string.digits + string.punctuation + "é"
    pieces = ["<pad>", "</s>", "<unk>", *characters]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)


def clip_tokenizer():
    letters = sorted(ByteLevel.alphabet())
    pieces = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


def _t5(model=transformers.T5EncoderModel):
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    return model(model.config_class(vocab_size=128, feed_forward_proj="gated-gelu", **sizes))


_CLIP_SIZES = {"intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def _clip(model=transformers.CLIPTextModel, width=TEXT_WIDTH):
    tokens = {"vocab_size": 514, "bos_token_id": 512, "eos_token_id": 513, "pad_token_id": 513}
    return model(model.config_class(hidden_size=width, projection_dim=24, **tokens, **_CLIP_SIZES))


def _image_vae(**options):
    return diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[8, 8, 16, 16],
        norm_num_groups=4,
        **options,
    )


def _unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        block_out_channels=[16, 32],
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=TEXT_WIDTH,
        **options,
    )


_SD_BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


def _sd():
    return diffusers.StableDiffusionPipeline(
        vae=_image_vae(),
        text_encoder=_clip(),
        tokenizer=clip_tokenizer(),
        unet=_unet(),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1, **_SD_BETAS),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def _sdxl():
    return diffusers.StableDiffusionXLPipeline(
        vae=_image_vae(scaling_factor=0.13025),
        text_encoder=_clip(width=TEXT_WIDTH // 2),
        text_encoder_2=_clip(transformers.CLIPTextModelWithProjection, TEXT_WIDTH // 2),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=_unet(
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=6 * 8 + 24,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(
            timestep_spacing="leading", steps_offset=1, **_SD_BETAS
        ),
    )


def _pixart():
    transformer = diffusers.PixArtTransformer2DModel(
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        cross_attention_dim=32,
        caption_channels=TEXT_WIDTH,
        sample_size=8,
    )
    return diffusers.PixArtSigmaPipeline(
        vae=_image_vae(),
        text_encoder=_t5(),
        tokenizer=t5_tokenizer(),
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(),
    )


def _flux():
    transformer = diffusers.FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=TEXT_WIDTH,
        pooled_projection_dim=16,
        guidance_embeds=True,
    )
    latents = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    return diffusers.FluxPipeline(
        vae=_image_vae(use_quant_conv=False, use_post_quant_conv=False, **latents),
        text_encoder=_clip(width=16),
        tokenizer=clip_tokenizer(),
        text_encoder_2=_t5(),
        tokenizer_2=t5_tokenizer(),
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True),
    )


def _wan(kind):
    parts = {
        "vae": diffusers.AutoencoderKLWan(base_dim=8),
        "text_encoder": _t5(transformers.UMT5EncoderModel),
        "tokenizer": t5_tokenizer(),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }
    sizes = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 48}
    sizes |= {"text_dim": TEXT_WIDTH, "freq_dim": 32}
    if kind == "wan":
        return diffusers.WanPipeline(transformer=diffusers.WanTransformer3DModel(**sizes), **parts)
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, image_size=32, patch_size=8, **_CLIP_SIZES
    )
    return diffusers.WanImageToVideoPipeline(
        transformer=diffusers.WanTransformer3DModel(
            in_channels=36,
            image_dim=16,
            added_kv_proj_dim=32,
            pos_embed_seq_len=2 * CLIP_TOKENS if kind == "wan-flf" else None,
            **sizes,
        ),
        image_encoder=transformers.CLIPVisionModelWithProjection(vision),
        image_processor=transformers.CLIPImageProcessor(
            size={"height": 32, "width": 32}, do_center_crop=False
        ),
        **parts,
    )


_BUILDERS = {"sd": _sd, "sdxl": _sdxl, "pixart": _pixart, "flux": _flux}

_WAN_VAE_NAMES = [
    (r"(resnets|down_blocks)(\.\d+)\.norm1", r"\1\2.residual.0"),
    (r"(resnets|down_blocks)(\.\d+)\.conv1", r"\1\2.residual.2"),
    (r"(resnets|down_blocks)(\.\d+)\.norm2", r"\1\2.residual.3"),
    (r"(resnets|down_blocks)(\.\d+)\.conv2", r"\1\2.residual.6"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
    ("down_blocks", "downsamples"),
    ("conv_shortcut", "shortcut"),
    ("conv_in", "conv1"),
    ("norm_out", "head.0"),
    ("conv_out", "head.2"),
    ("post_quant_conv", "conv2"),
    ("quant_conv", "conv1"),
]
_IMAGE_VAE_NAMES = [
    (r"down_blocks", "down"),
    (r"(\d)\.resnets", r"\1.block"),
    (r"(up|down)samplers\.0", r"\1sample"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"to_([qkv])", r"\1"),
    (r"to_out\.0", "proj_out"),
    (r"(group|conv)_norm", "norm"),
    ("conv_shortcut", "nin_shortcut"),
]
_UNET_NAMES = [
    (r"(resnets\.\d)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d)\.conv1", r"\1.in_layers.2"),
    (r"(resnets\.\d)\.norm2", r"\1.out_layers.0"),
    (r"(resnets\.\d)\.conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"down_blocks\.(\d)\.resnets\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.0"),
    (r"down_blocks\.1\.attentions\.0", "input_blocks.3.1"),
    (r"down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"middle_block.{2 * int(m[1])}"),
    (r"mid_block\.attentions\.0", "middle_block.1"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0"),
    (r"up_blocks\.0\.attentions\.(\d)", r"output_blocks.\1.1"),
    (r"up_blocks\.0\.upsamplers\.0", "output_blocks.1.2"),
    (r"time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"add_embedding\.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
]
_UMT5_NAMES = [
    (r"shared|encoder\.embed_tokens", "token_embedding"),
    (r"encoder\.final_layer_norm", "norm"),
    (r"encoder\.block", "blocks"),
    (r"layer\.0\.SelfAttention\.relative_attention_bias", "pos_embedding.embedding"),
    (r"layer\.0\.SelfAttention", "attn"),
    (r"layer\.0\.layer_norm", "norm1"),
    (r"layer\.1\.layer_norm", "norm2"),
    (r"layer\.1\.DenseReluDense\.wi_0", "ffn.gate.0"),
    (r"layer\.1\.DenseReluDense\.wi_1", "ffn.fc1"),
    (r"layer\.1\.DenseReluDense\.wo", "ffn.fc2"),
]


def renamed(weights, names):
    result = {}
    for key, tensor in weights.items():
        for pattern, replacement in names:
            key = re.sub(pattern, replacement, key)
        result[key] = tensor
    return result


def in_scaled_fp8(weights, layers, layout="old"):
    """The weights whose names match `layers` quantised as in ComfyUI's `old` or `new` files.

    Returns the file's tensors, and the weights that they stand for.
    """
    stored, true = dict(weights), dict(weights)
    for key in [key for key in weights if re.search(f"({layers})\\.weight$", key)]:
        layer, scale = key.removesuffix(".weight"), weights[key].abs().max() / 448
        stored[key] = (weights[key] / scale).to(torch.float8_e4m3fn)
        true[key] = stored[key].float() * scale
        if layout == "old":
            stored |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.ones(())}
            prefix = re.match(r"(model\.diffusion_model\.)?", key)[0]
            stored[f"{prefix}scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
        else:
            stored |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.ones(())}
            stored[f"{layer}.comfy_quant"] = layer_format("float8_e4m3fn")
    return stored, true


def layer_format(name):
    return torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)


def save_tensors(tensors, file):
    """Returns the file as text."""
    save_file({key: each.contiguous().clone() for key, each in tensors.items()}, file)
    return str(file)


def pictures(count, frames, height, width, seed=0):
    """Smooth uint8 [B, T, H, W, 3], which an encoder tells apart better than noise."""
    coarse = torch.rand(count, 3, 2, 4, 4, generator=torch.Generator().manual_seed(seed))
    smooth = torch.nn.functional.interpolate(coarse, (frames, height, width), mode="trilinear")
    return (smooth * 255).byte().permute(0, 2, 3, 4, 1).contiguous()
