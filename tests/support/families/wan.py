import diffusers

from support.autoencoders import wan22_vae
from support.families.case import Case
from support.pipelines import renamed, tiny_pipeline

_ORIGINAL_NAMES = [
    ("^scale_shift_table", "head.modulation"),
    ("scale_shift_table", "modulation"),
    ("^proj_out", "head.head"),
    ("attn1", "self_attn"),
    ("attn2", "cross_attn"),
    (r"to_out\.0", "o"),
    ("to_([qkv])", r"\1"),
    ("add_([kv])_proj", r"\1_img"),
    ("norm_added_k", "norm_k_img"),
    (r"condition_embedder\.image_embedder", "img_emb"),
    (r"img_emb\.norm(\d)", lambda m: f"img_emb.proj.{4 * int(m[1]) - 4}"),
    (r"img_emb\.ff\.net\.(\d)(\.proj)?", lambda m: f"img_emb.proj.{int(m[1]) + 1}"),
    ("pos_embed", "emb_pos"),
    (r"ffn\.net\.(\d)(\.proj)?", r"ffn.\1"),
    (r"\.norm2", ".norm3"),
    (r"condition_embedder\.time_proj", "time_projection.1"),
    (r"condition_embedder\.(\w+)_embedder\.linear_1", r"\1_embedding.0"),
    (r"condition_embedder\.(\w+)_embedder\.linear_2", r"\1_embedding.2"),
]


class Wan(Case):
    kind = family = "wan"
    parameters = {"14B": 14.29, "1.3B": 1.419, "5B": 5.0}
    frames = 5

    def build(self):
        return tiny_pipeline(self.kind)

    def text(self, pipeline, caption, references):
        padded, _ = pipeline.encode_prompt(caption, None, False, max_sequence_length=512)
        return {"text_embedding": padded[0, : int(padded[0].any(dim=1).sum())]}

    def in_single_file(self, denoiser):
        return renamed(denoiser.state_dict(), _ORIGINAL_NAMES)

    def run(self, pipeline, pictures, **options):
        pipeline(**dict(zip(["image", "last_image"], pictures, strict=False)), **options)


class ImageToVideo(Wan):
    kind, parameters, given_frames = "wan-i2v", None, (0,)


class FirstAndLastFrame(ImageToVideo):
    kind, given_frames = "wan-flf", (0, -1)


class Experts(Wan):
    kind, parameters = "wan-a14b", None
    denoisers = ("transformer", "transformer_2")

    def build(self):
        pipeline_class, channels, boundary = diffusers.WanPipeline, 16, 0.875
        if self.given_frames:
            pipeline_class, channels, boundary = diffusers.WanImageToVideoPipeline, 36, 0.9
        parts = tiny_pipeline("wan").components
        model = parts["transformer"]
        for name in self.denoisers:
            parts[name] = type(model).from_config(model.config, in_channels=channels)
        return pipeline_class(**parts, boundary_ratio=boundary)

    def load_lora(self, pipeline, folder, layout):
        pipeline.load_lora_weights(str(folder / "high" / layout), adapter_name="high")
        options = {"adapter_name": "low", "load_into_transformer_2": True}
        pipeline.load_lora_weights(str(folder / "low" / layout), **options)


class ImageToVideoExperts(Experts):
    kind, given_frames = "wan-a14b-i2v", (0,)


class FiveB(Wan):
    kind, parameters = "wan-5b", None
    size, token = (64, 32), 32

    def build(self):
        parts = tiny_pipeline("wan").components | {"vae": wan22_vae()}
        model = parts["transformer"]
        parts["transformer"] = type(model).from_config(
            model.config, in_channels=48, out_channels=48
        )
        name = "WanImageToVideoPipeline" if self.given_frames else "WanPipeline"
        return getattr(diffusers, name)(**parts, expand_timesteps=True)


class FiveBWithFirstFrame(FiveB):
    kind, given_frames = "wan-5b-i2v", (0,)
