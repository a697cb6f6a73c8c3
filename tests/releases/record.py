"""Records what the installed release writes, which every later one must open.

    python tests/releases/record.py tests/releases/VERSION.tar.gz

The archive holds the models and sources too, since the outputs know them by their content.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers

sys.path.append(str(Path(__file__).parents[1]))

from support import media, pipelines, seq2seq
from support.diffusion import train
from support.encoding import encode, job_spec, picture

TEN_BITS = ["-pix_fmt", "yuv420p10le"]


def save_models():
    torch.manual_seed(0)
    wan = pipelines.tiny_pipeline("wan")
    wan.vae = diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 2], num_res_blocks=1)
    sizes = {"num_layers": 1, "num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8}
    wan.transformer = diffusers.WanTransformer3DModel(text_dim=32, freq_dim=8, **sizes)
    wan.save_pretrained("wan")
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 101}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained("t5")
    pipelines.t5_tokenizer().save_pretrained("t5")


def save_sources():
    """The files under `wrong` are those that 0.1.1 decoded wrongly."""
    odd, even = picture(0, 38, 32), picture(1, 40, 32)  # by the offset of their crop
    media.film("media/sound/eight-bits.mp4", odd, "-pix_fmt", "yuv420p")
    media.film("media/sound/ten-bits.mp4", even, *TEN_BITS)
    media.film("media/sound/sixteen-fps.mkv", even, rate=16)
    picture(2).save("media/sound/photo.jpg")
    media.cut_out(picture(3)).save("media/sound/cut-out.png")
    media.film("media/wrong/ten-bits.mp4", odd, *TEN_BITS)
    media.write_clock("media/wrong/sixty-fps.mp4", 1, 60, 0)
    media.film("media/wrong/alpha.webm", media.cut_out(even), "-pix_fmt", "yuva420p")
    media.film("media/wrong/fields.mp4", even, "-vf", "setfield=tff", "-flags", "+ildct")
    media.in_gamut(picture(4), "p3").save("media/wrong/p3.png", icc_profile=media.icc_profile("p3"))
    picture(5).save("media/wrong/p3-masklabel.png")
    for name, seconds in {"a/sound": 1, "b/sound": 1, "a/wrong": 3, "b/wrong": 1}.items():
        media.write_clock(f"pairs/{name}.mp4", seconds, 10, 0)
    seq2seq.save_pairs("pairs.jsonl", seq2seq.make_pairs(8))


def jobs():
    def dataset(name, window="head", **source):
        source = {"path": "media", "caption": {"fileName": True}} | source
        return job_spec("wan", source, f"encoded/{name}", video={"frames": 5, "window": window})

    def run(name, **task):
        training = {"globalBatchSize": 2, "steps": 2, "learningRate": 0.01, "schedule": "constant"}
        return task | {"training": training, "output": {"path": f"runs/{name}"}}

    streams = {"include": ["a/*"], "streams": {"a": "{path}", "b": "b/{name}"}, "id": "{stem}"}
    datasets = {
        "mixed": dataset("mixed"),
        "sound": dataset("sound", include=["sound/*"]),
        "pairs": dataset("pairs", "center", path="pairs", **streams),
    }
    lora = {"model": "wan", "datasets": [{"path": "encoded/sound"}], "lora": {"rank": 1}}
    runs = {
        "lora": run("lora", diffusion=lora),
        "t5": run("t5", seq2seq={"model": "t5", "train": "pairs.jsonl"}),
    }
    return datasets, runs


def main(archive):
    save_models()
    save_sources()
    datasets, runs = jobs()
    for spec in datasets.values():
        encode(spec)
    longer = {}
    for name, spec in runs.items():
        train(spec)
        with tempfile.TemporaryDirectory() as output:
            four = {"training": spec["training"] | {"steps": 4}, "output": {"path": output}}
            longer[name] = train(spec | four)
    record = {"datasets": datasets, "runs": runs, "histories of four steps": longer}
    Path("jobs.json").write_text(json.dumps(record, indent=1))
    with tarfile.open(archive, "w:gz") as packed:
        packed.add(".", filter=lambda entry: entry.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory(prefix="stoker-release-") as folder:
        os.chdir(folder)
        main(target)
