import diffusers

from support.autoencoders import wan22_vae
from support.families.case import Case
from support.pipelines import tiny_pipeline


class Wan(Case):
    kind = family = "wan"
    parameters = {"14B": 14.29, "1.3B": 1.419, "5B": 5.0}
    frames = 5
    learner = {"num_attention_heads": 6, "num_layers": 1}

    def build(self):
        return tiny_pipeline(self.kind)

    def text(self, pipeline, caption, references):
        padded, _ = pipeline.encode_prompt(caption, None, False, max_sequence_length=512)
        return {"text_embedding": padded[0, : int(padded[0].any(dim=1).sum())]}

    def run(self, pipeline, pictures, **options):
        pipeline(**dict(zip(["image", "last_image"], pictures, strict=False)), **options)


class ImageToVideo(Wan):
    kind, parameters, given_frames = "wan-i2v", None, (0,)
    learner = Wan.learner | {"added_kv_proj_dim": 96}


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
    learner = {"num_attention_heads": 14, "num_layers": 1}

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
