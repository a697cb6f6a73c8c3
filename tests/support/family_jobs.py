"""Jobs on one kind of model from `support.families`."""

import numpy as np
import torch
from PIL import Image

from support.encoding import encode, job_spec, picture, write_video

CAPTIONS = ["a Pier", "two boats in the fog", "sand"]


class Study:
    """A pipeline saved in `model`, and a sample for each caption encoded for it in `dataset`."""

    def __init__(self, case, folder, pipeline=None, captions=CAPTIONS, size=None, frames=None):
        self.case, self.source = case, folder / "source"
        self.model, self.dataset = folder / "model", folder / "dataset"
        self.size, self.frames = size or case.size, case.frames and (frames or case.frames)
        case.save(pipeline or case.pipeline(), self.model)
        sizes = [size or each for each in case.references]
        self.references = [picture(10 + at, *each) for at, each in enumerate(sizes)]
        for at, reference in enumerate(self.references):
            (self.source / f"given-{at}").mkdir(parents=True)
            for number in range(len(captions)):
                reference.save(self.source / f"given-{at}/{number}.png")
        self.pixels = [self._write_sample(*each) for each in enumerate(captions)]
        encode(self.encode_spec(self.dataset))

    def encode_spec(self, output, **fields):
        source = {"path": self.source, "include": ["targets/*"], "caption": {"missing": "empty"}}
        if self.references:
            source["references"] = [
                f"given-{at}/{{stem}}.png" for at in range(len(self.references))
            ]
        model = {"path": str(self.model), "maxTokens": self.case.max_tokens}
        usual = {"size": dict(zip(["width", "height"], self.size, strict=True))}
        if self.frames:
            usual["video"] = {"frames": self.frames}
        return job_spec({k: v for k, v in model.items() if v}, source, output, **usual) | fields

    def train_spec(self, output, training=None, prompt=None, **diffusion):
        usual = {"model": str(self.model), "datasets": [{"path": str(self.dataset)}]}
        return {
            "diffusion": usual | diffusion,
            "training": {"globalBatchSize": len(self.pixels), "steps": 1} | (training or {}),
            "evaluation": {"prompts": [prompt | self._prompt_files()]} if prompt else {},
            "output": {"path": str(output)},
        }

    def drawn_by(self, pipeline, prompt):
        """The raw latent that a stock pipeline draws for a manifest's prompt."""
        options = dict(zip(["width", "height"], self.size, strict=True))
        return self.case.drawn_latent(
            pipeline,
            self.references or self._given_frames(),
            prompt=prompt["text"],
            num_inference_steps=prompt["steps"],
            generator=torch.Generator().manual_seed(prompt["seed"]),
            **options | ({"num_frames": self.frames} if self.frames else {}),
        )

    @torch.no_grad()
    def latent_of(self, vae, number=0):
        return self.case.posterior(vae, self.pixels[number].permute(3, 0, 1, 2)[None] / 127.5 - 1)

    def _write_sample(self, number, caption):
        """Returns uint8 [T, H, W, 3]."""
        stem = self.source / "targets" / str(number)
        stem.parent.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(".txt").write_text(caption)
        if (self.frames or 1) > 1:
            options = {"seed": number, "size": self.size, "rate": self.case.rate}
            return torch.from_numpy(write_video(stem.with_suffix(".mp4"), self.frames, **options))
        picture(number, *self.size).save(stem.with_suffix(".png"))
        return torch.from_numpy(np.array(picture(number, *self.size)))[None]

    def _given_frames(self):
        return [Image.fromarray(self.pixels[0][at].numpy()) for at in self.case.given_frames]

    def _prompt_files(self):
        fields = dict(zip(["width", "height"], self.size, strict=True))
        for field, frame in zip(["image", "lastImage"], self._given_frames(), strict=False):
            fields[field] = str(self.source / f"{field}.png")
            frame.save(fields[field])
        if self.references:
            places = range(len(self.references))
            fields["references"] = [str(self.source / f"given-{at}/0.png") for at in places]
        return fields
