"""The stock pipelines are run with the modalities parted, and with plain guidance."""

from unittest import mock

import diffusers
import transformers

from support.autoencoders import ltx2_vae
from support.families.case import Case
from support.originals import seeded
from support.pipelines import renamed

_ORIGINAL_NAMES = [
    ("proj_in", "patchify_proj"),
    ("time_embed\\.", "adaln_single."),
    ("prompt_adaln", "prompt_adaln_single"),
    ("av_cross_attn_video_scale_shift", "av_ca_video_scale_shift_adaln_single"),
    ("av_cross_attn_audio_scale_shift", "av_ca_audio_scale_shift_adaln_single"),
    ("av_cross_attn_video_a2v_gate", "av_ca_a2v_gate_adaln_single"),
    ("av_cross_attn_audio_v2a_gate", "av_ca_v2a_gate_adaln_single"),
    ("(video|audio)_a2v_cross_attn_scale_shift_table", r"scale_shift_table_a2v_ca_\1"),
    ("norm_([qk])", r"\1_norm"),
]
_ORIGINAL_CONNECTOR_NAMES = [
    ("^text_proj_in", "text_embedding_projection.aggregate_embed"),
    ("^(video|audio)_text_proj_in", r"text_embedding_projection.\1_aggregate_embed"),
    ("^(video|audio)_connector", r"model.diffusion_model.\1_embeddings_connector"),
    ("transformer_blocks", "transformer_1d_blocks"),
    ("norm_([qk])", r"\1_norm"),
]
_TEXT_WIDTH, _VIDEO_WIDTH, _AUDIO_WIDTH = 16, 48, 8


def original_connectors(connectors):
    return renamed(connectors.state_dict(), _ORIGINAL_CONNECTOR_NAMES)


def gemma_tokenizer():
    """One token for each byte, after one that begins the text."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.GemmaTokenizer(vocab=vocab, merges=[], add_bos_token=True)


class Ltx2(Case):
    kind = family = "ltx2"
    parameters = {"2": 18.88, "2.3": 18.99, "2.5": 18.99}
    size, token, frames, rate = (96, 64), 32, 9, 24
    max_tokens = 128
    gemma_layers = 6  # every one is read, and the sixth is the first to attend to everything
    denoiser_options = {}
    connector_options = {}

    def build(self):
        text = {
            **{"vocab_size": 264, "hidden_size": _TEXT_WIDTH, "intermediate_size": 16},
            **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
            **{"num_hidden_layers": self.gemma_layers, "sliding_window": 1024},
        }
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True,
            base_shift=0.95,
            max_shift=2.05,
            base_image_seq_len=1024,
            shift_terminal=0.1,
        )
        name = "LTX2ImageToVideoPipeline" if self.given_frames else "LTX2Pipeline"
        return getattr(diffusers, name)(
            scheduler=scheduler,
            vae=ltx2_vae(),
            text_encoder=seeded(lambda: self.gemma(text)),
            tokenizer=gemma_tokenizer(),
            connectors=seeded(self.connectors),
            transformer=self.denoiser(),
            audio_vae=diffusers.AutoencoderKLLTX2Audio(ch_mult=(1,), num_res_blocks=1),
            vocoder=diffusers.LTX2Vocoder(hidden_channels=32),
        )

    def gemma(self, text):
        tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
        tower |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
        rope = {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "query_pre_attn_scalar": 8}
        config = transformers.Gemma3Config(
            text_config=text | rope,
            vision_config=tower | {"vision_use_head": False},
            mm_tokens_per_image=4,
        )
        return transformers.Gemma3ForConditionalGeneration(config)

    def connectors(self):
        config = {"caption_channels": _TEXT_WIDTH, "text_proj_in_factor": self.gemma_layers + 1}
        for stream in ("video", "audio"):
            config[f"{stream}_connector_num_attention_heads"] = 1
            config[f"{stream}_connector_attention_head_dim"] = _TEXT_WIDTH
        return diffusers.LTX2TextConnectors(**config | self.connector_options, rope_type="split")

    def denoiser(self):
        return diffusers.LTX2VideoTransformer3DModel(
            num_layers=2,
            num_attention_heads=2,
            attention_head_dim=_VIDEO_WIDTH // 2,
            cross_attention_dim=_VIDEO_WIDTH,
            audio_num_attention_heads=2,
            audio_attention_head_dim=_AUDIO_WIDTH // 2,
            audio_cross_attention_dim=_AUDIO_WIDTH,
            caption_channels=_TEXT_WIDTH,
            rope_type="split",
            **self.denoiser_options,
        )

    def text(self, pipeline, caption, references):
        states, mask, _, _ = pipeline.encode_prompt(caption, do_classifier_free_guidance=False)
        video, _, mask = pipeline.connectors(states, mask)
        assert mask.all()
        return {"text_embedding": video[0]}

    def in_single_file(self, denoiser):
        return renamed(denoiser.state_dict(), _ORIGINAL_NAMES)

    def last_layer(self, vae):
        return vae.encoder.conv_out.conv

    def posterior(self, vae, pixels):
        return vae.encode(pixels).latent_dist.mean[0]

    def run(self, pipeline, pictures, **options):
        forward = pipeline.transformer.forward

        def parted(**inputs):
            return forward(**inputs | {"isolate_modalities": True})

        for stream in ("", "audio_"):
            options |= {f"{stream}stg_scale": 0, f"{stream}guidance_rescale": 0}
            options |= {f"{stream}modality_scale": 1}
        if pictures:
            options |= {"image": pictures[0], "image_crf": 0}
        with mock.patch.object(pipeline.transformer, "forward", parted):
            pipeline(**options, max_sequence_length=self.max_tokens)


class Ltx23(Ltx2):
    """With a first frame, whose timestep is not the one that modulates the text."""

    kind, parameters, given_frames = "ltx2.3-i2v", None, (0,)
    denoiser_options = {
        **{"gated_attn": True, "audio_gated_attn": True, "perturbed_attn": True},
        **{"cross_attn_mod": True, "audio_cross_attn_mod": True, "use_prompt_embeddings": False},
    }
    connector_options = {
        **{"per_modality_projections": True, "proj_bias": True},
        **{"video_hidden_dim": _VIDEO_WIDTH, "audio_hidden_dim": _AUDIO_WIDTH},
        **{"video_gated_attn": True, "audio_gated_attn": True},
        "video_connector_num_attention_heads": 2,
        "video_connector_attention_head_dim": _VIDEO_WIDTH // 2,
        "audio_connector_num_attention_heads": 2,
        "audio_connector_attention_head_dim": _AUDIO_WIDTH // 2,
    }


class Ltx25(Ltx23):
    kind, given_frames = "ltx2.5", ()
    denoiser_options = {
        **Ltx23.denoiser_options,
        **{"ff_bias": False, "use_keyframes_abs_pos_embedding": True},
    }

    def gemma(self, text):
        own = {"global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        config = transformers.Gemma4UnifiedConfig(
            text_config=text | own,
            vision_config={"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
            audio_config={"audio_embed_dim": 8},
        )
        return transformers.Gemma4UnifiedForConditionalGeneration(config)
