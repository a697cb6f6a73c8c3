import re
from unittest import mock

import diffusers
import torch
import transformers
from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.autoencoders import flux2_vae
from support.families.case import QWEN_VOCABULARY, Case, qwen_tokenizer

NARROW = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.2}
NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1}
CHAT_ML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
_OUTSIDE_BLOCKS = {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_guidance_embed.timestep_embedder": "time_in",
    "time_guidance_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    ".linear.": ".lin.",
    "proj_out": "final_layer.linear",
}
_DOUBLE = {
    "attn.to_out.0.weight": "img_attn.proj.weight",
    "attn.to_add_out.weight": "txt_attn.proj.weight",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    "ff.linear_in.weight": "img_mlp.0.weight",
    "ff.linear_out.weight": "img_mlp.2.weight",
    "ff_context.linear_in.weight": "txt_mlp.0.weight",
    "ff_context.linear_out.weight": "txt_mlp.2.weight",
}
_SINGLE = {
    "attn.to_qkv_mlp_proj.weight": "linear1.weight",
    "attn.to_out.weight": "linear2.weight",
    "attn.norm_q.weight": "norm.query_norm.scale",
    "attn.norm_k.weight": "norm.key_norm.scale",
}


def mistral_tokenizer():
    """Like the published one, it pads on the left, and adds a start that its template has too.
    The system message is one token, so that a short window still holds a caption."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "<pad>"]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    core.add_tokens([SYSTEM_MESSAGE, "[system]", "[user]", "[end]", "[IMG]"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        pad_token="<pad>",
        padding_side="left",
        chat_template="<s>{% for turn in messages %}[{{ turn.role }}]{{ turn.content[0].text }}"
        "[end]{% endfor %}{% if add_generation_prompt %}?{% endif %}",
    )


class Dev(Case):
    kind = family = "flux2"
    parameters = {"dev": 32.22}
    learning = {"guidance": 4.0}
    max_tokens = 32

    def build(self):
        """The published tokenizer is in a processor, which cannot be built without torchvision."""
        parts = self.parts(guidance_embeds=True)
        return diffusers.Flux2Pipeline(
            **parts, text_encoder=self.text_encoder(), tokenizer=mistral_tokenizer()
        )

    def text_encoder(self, **changes):
        text = {"model_type": "mistral", "num_hidden_layers": 32, "vocab_size": 264, "head_dim": 8}
        text |= {"rms_norm_eps": 1e-5, "rope_theta": 1e9, "sliding_window": None}
        vision = {"model_type": "pixtral", "num_hidden_layers": 1, "head_dim": 16}
        config = transformers.Mistral3Config(
            text_config=NARROW | text | changes,
            vision_config=NARROW | vision,
            tie_word_embeddings=False,
        )
        return transformers.Mistral3ForConditionalGeneration(config)

    def parts(self, **denoiser):
        sizes = {"num_layers": 1, "num_single_layers": 2, "joint_attention_dim": 48}
        heads = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": (4,) * 4}
        return {
            "vae": flux2_vae(),
            "transformer": diffusers.Flux2Transformer2DModel(**sizes | heads | denoiser),
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(
                shift=3.0, use_dynamic_shifting=True
            ),
        }

    def text(self, pipeline, caption, references):
        return {"text_embedding": pipeline.encode_prompt(caption)[0][0]}

    def run(self, pipeline, pictures, **options):
        """The pipeline refuses a reference with a side under 64 pixels."""
        with mock.patch.object(pipeline.image_processor, "check_image_input"):
            pipeline(image=list(pictures) or None, max_sequence_length=self.max_tokens, **options)

    def in_single_file(self, denoiser):
        tensors = {}
        for key, tensor in denoiser.state_dict().items():
            if key == "norm_out.linear.weight":
                tensor = torch.cat(tensor.chunk(2)[::-1])
            if not re.match(r"(single_)?transformer_blocks", key):
                for ours, theirs in _OUTSIDE_BLOCKS.items():
                    key = key.replace(ours, theirs)
                tensors[key] = tensor
        for at, block in enumerate(denoiser.transformer_blocks):
            own, prefix = block.state_dict(), f"double_blocks.{at}."
            tensors |= {prefix + theirs: own[ours] for ours, theirs in _DOUBLE.items()}
            for stream, layer in {"img": "to_{}", "txt": "add_{}_proj"}.items():
                parts = [own[f"attn.{layer.format(each)}.weight"] for each in "qkv"]
                tensors[f"{prefix}{stream}_attn.qkv.weight"] = torch.cat(parts)
        for at, block in enumerate(denoiser.single_transformer_blocks):
            own = block.state_dict()
            tensors |= {f"single_blocks.{at}.{_SINGLE[key]}": each for key, each in own.items()}
        return tensors


class Klein(Dev):
    kind = family = "flux2-klein"
    parameters = {"4B": 3.876, "9B": 9.08}
    references = ((48, 32), (32, 64))
    learning = {}
    max_tokens = 56

    def build(self, width=16, is_distilled=False):
        tokenizer = qwen_tokenizer()
        tokenizer.chat_template = CHAT_ML
        return diffusers.Flux2KleinPipeline(
            **self.parts(guidance_embeds=False, joint_attention_dim=3 * width),
            text_encoder=self.text_encoder(hidden_size=width),
            tokenizer=tokenizer,
            is_distilled=is_distilled,
        )

    def text_encoder(self, **changes):
        own = {"num_hidden_layers": 29, "head_dim": 8, "rope_theta": 1e6}
        config = transformers.Qwen3Config(**NARROW | QWEN_VOCABULARY | own | changes)
        return transformers.Qwen3ForCausalLM(config)
