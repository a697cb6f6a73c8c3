import diffusers
import torch
import transformers

from support.autoencoders import kl_vae
from support.families.case import QWEN_VOCABULARY, Case, qwen_chat_tokenizer


class ZImage(Case):
    kind = family = "z-image"
    parameters = {"6B": 6.155}

    def build(self):
        config = transformers.Qwen3Config(
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=3,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=16,
            initializer_range=0.2,  # so that every layer has a say
            **QWEN_VOCABULARY,
        )
        flux = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
        denoiser = diffusers.ZImageTransformer2DModel(
            dim=48,
            n_layers=2,
            n_refiner_layers=1,
            n_heads=3,
            n_kv_heads=3,
            cap_feat_dim=32,
            axes_dims=[4, 6, 6],
            axes_lens=[1536, 512, 512],
        )
        for token in (denoiser.x_pad_token, denoiser.cap_pad_token):
            torch.nn.init.normal_(token)
        return diffusers.ZImagePipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
            vae=kl_vae(use_quant_conv=False, use_post_quant_conv=False, **flux),
            text_encoder=transformers.Qwen3Model(config),
            tokenizer=qwen_chat_tokenizer(),
            transformer=denoiser,
        )

    def text(self, pipeline, caption, references):
        return {"text_embedding": pipeline.encode_prompt(caption)[0][0]}

    def in_single_file(self, denoiser):
        tensors = denoiser.state_dict()
        for block in [key.removesuffix("to_q.weight") for key in tensors if ".to_q." in key]:
            parts = [tensors.pop(f"{block}to_{each}.weight") for each in "qkv"]
            tensors[f"{block}qkv.weight"] = torch.cat(parts)
            for ours, theirs in {"to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}.items():
                tensors[f"{block}{theirs}.weight"] = tensors.pop(f"{block}{ours}.weight")
        tensors["norm_final.weight"] = torch.ones(denoiser.config.dim)  # which some files have
        return {k.removeprefix("all_").replace(".2-1.", "."): v for k, v in tensors.items()}
