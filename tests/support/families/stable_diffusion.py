from support.families.case import V_PREDICTION, Case
from support.pipelines import tiny_pipeline


class StableDiffusion(Case):
    kind = family = "sd"
    parameters = {"1": 0.8595, "2": 0.8659}
    denoisers = ("unet",)
    learning = V_PREDICTION | {"captionDropout": 0.5}  # SDXL guides away from zeros

    def build(self):
        return tiny_pipeline(self.kind)

    def text(self, pipeline, caption, references):
        return {"text_embedding": pipeline.encode_prompt(caption, "cpu", 1, False)[0][0]}


class StableDiffusionXL(StableDiffusion):
    kind = family = "sdxl"
    parameters = {"base": 2.567}

    def text(self, pipeline, caption, references):
        states, _, pooled, _ = pipeline.encode_prompt(caption, do_classifier_free_guidance=False)
        return {"text_embedding": states[0], "pooled_embedding": pooled[0]}
