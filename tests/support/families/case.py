"""What the families' shared suite must know of one kind of model. None of it comes from Stoker."""

from unittest import mock

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

# Noise is too hard for a tiny model to predict: sampling multiplies its error by up to 150.
V_PREDICTION = {"scheduler": {"prediction_type": "v_prediction"}}


class Case:
    kind = None  # its name in the suite
    family: str
    # Billions of parameters, for each of the family's `published` sizes. One case gives them.
    parameters = None
    denoisers = ("transformer",)  # the pipeline's attributes
    size = (48, 32)  # width and height
    token = 16  # the side of a picture that is one token
    frames = None  # of a clip; None for photos
    rate = 16  # the frames a second that the pipeline assumes
    given_frames = ()  # the frames that the model is given: the first, and perhaps the last
    references = ()  # each one's width and height
    learning = {}  # any more fields of `diffusion` that it needs to learn one picture
    max_tokens = None  # for the suite's jobs, if the stock pipeline takes it too

    def build(self):
        """The pipeline. The caller seeds it."""
        raise NotImplementedError

    def text(self, pipeline, caption, references):
        """What Stoker must cache for a caption, by name, from the pipeline's own code."""
        raise NotImplementedError

    def pipeline(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            pipeline = self.build()
        for part in pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.eval()
        return pipeline

    def save(self, pipeline, folder):
        pipeline.save_pretrained(folder)

    def load(self, folder):
        """An export, as a user would load it."""
        return diffusers.DiffusionPipeline.from_pretrained(folder)

    def load_lora(self, pipeline, folder, layout):
        """`layout` is the folder of one of an export's files: "" or "comfyui"."""
        pipeline.load_lora_weights(str(folder / layout))

    def in_single_file(self, denoiser):
        """Its tensors as the file that ComfyUI users have names them. They may have no values."""
        return denoiser.state_dict()

    def run(self, pipeline, pictures, **options):
        """Call the pipeline, with its own defaults for guidance.

        `pictures` are the references or the given frames. `options` are `prompt`, `width`,
        `height`, `num_inference_steps`, `generator` and for clips `num_frames`.
        """
        pipeline(**options)

    def posterior(self, vae, pixels):
        """The mean for [1, 3, T, H, W] between -1 and 1."""
        is_flat = isinstance(vae, diffusers.AutoencoderKL | diffusers.AutoencoderKLFlux2)
        mean = vae.encode(pixels[:, :, 0] if is_flat else pixels).latent_dist.mean[0]
        return mean if is_flat or self.frames else mean[:, 0]

    def last_layer(self, vae):
        """The convolution whose first outputs are the posterior's mean."""
        return vae.quant_conv or vae.encoder.conv_out

    @torch.no_grad()
    def drawn_latent(self, pipeline, pictures, **options):
        """What the pipeline hands to its VAE's decoder."""

        def stop(latent, *_, **__):
            raise _Decoding(latent[0] if self.frames or latent.ndim == 4 else latent[0, :, 0])

        pipeline.set_progress_bar_config(disable=True)
        try:
            with mock.patch.object(pipeline.vae, "decode", stop):
                self.run(pipeline, pictures, **options)
        except _Decoding as decoding:
            return decoding.args[0]
        raise AssertionError("the pipeline decoded nothing")


class _Decoding(BaseException):
    pass


QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>"]
QWEN_TOKENS += ["<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# A vision-language config's entries for `qwen_tokenizer`.
QWEN_PICTURE_IDS = {
    "vision_start_token_id": 259,
    "vision_end_token_id": 260,
    "image_token_id": 261,
    "video_token_id": 262,
}
QWEN_VOCABULARY = {"vocab_size": 264, "bos_token_id": 256, "eos_token_id": 258}


def qwen_tokenizer():
    """One token for each byte."""
    pieces = [*sorted(ByteLevel.alphabet()), *QWEN_TOKENS]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return transformers.Qwen2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=QWEN_TOKENS[1:])


def without_video(processor_class, **parts):
    """A vision-language processor that can be built without torchvision."""
    with mock.patch.object(processor_class, "check_argument_for_proper_class"):
        return processor_class(**parts, video_processor=None)


def save_with_processor(pipeline, folder):
    """As the published pipelines keep it. `without_video`'s cannot save itself."""
    with mock.patch.object(type(pipeline.processor), "save_pretrained", lambda *_, **__: None):
        pipeline.save_pretrained(folder)
    pipeline.processor.image_processor.save_pretrained(folder / "processor")
    pipeline.processor.tokenizer.save_pretrained(folder / "processor")


def qwen_chat_tokenizer():
    """With a chat template that, like Qwen3's, adds an empty thought when thinking is off."""
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}{{ '\\n' }}"
        "{{ turn.content if turn.content is string else turn.content[0].text }}"
        "<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )
    return tokenizer


def qwen3_vl_config(layers):
    """Its vision tower has the published patches, and adds to the first layer's output."""
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}
    text = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    text |= {"num_hidden_layers": layers, "rope_parameters": rope | {"mrope_interleaved": True}}
    text["initializer_range"] = 0.1  # so that positions and every layer have a say
    vision = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    return transformers.Qwen3VLConfig(
        text_config=sizes | text | QWEN_VOCABULARY,
        vision_config=sizes | vision | {"num_position_embeddings": 16},
        **QWEN_PICTURE_IDS,
    )
