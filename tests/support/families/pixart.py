import peft

from support.families.case import V_PREDICTION, Case
from support.pipelines import tiny_pipeline


class PixArt(Case):
    kind = family = "pixart"
    parameters = {"sigma": 0.611, "alpha": 0.611}
    learning = V_PREDICTION

    def build(self):
        return tiny_pipeline("pixart")

    def text(self, pipeline, caption, references):
        padded, mask, *_ = pipeline.encode_prompt(caption, False)
        return {"text_embedding": padded[0, mask[0].bool()]}

    def run(self, pipeline, pictures, **options):
        pipeline(use_resolution_binning=False, clean_caption=False, **options)

    def load_lora(self, pipeline, folder, layout):
        """Its pipelines have no `load_lora_weights`."""
        peft.PeftModel.from_pretrained(pipeline.transformer, folder / "peft")
