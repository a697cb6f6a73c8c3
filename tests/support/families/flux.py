import diffusers

from support.families.case import Case
from support.pipelines import tiny_pipeline


class Flux(Case):
    kind = family = "flux"
    parameters = {"dev": 11.90, "schnell": 11.89}
    learning = {"guidance": 3.5}
    max_tokens = 24

    def build(self):
        return tiny_pipeline("flux")

    def text(self, pipeline, caption, references):
        states, pooled, _ = pipeline.encode_prompt(caption)
        return {"text_embedding": states[0], "pooled_embedding": pooled[0]}

    def run(self, pipeline, pictures, **options):
        pipeline(max_sequence_length=self.max_tokens, **options)


class Kontext(Flux):
    kind = family = "flux-kontext"
    references = ((32, 32),)

    def build(self):
        return diffusers.FluxKontextPipeline(**super().build().components)

    def run(self, pipeline, pictures, **options):
        area = options["width"] * options["height"]
        super().run(pipeline, (), image=pictures[0], max_area=area, _auto_resize=False, **options)
