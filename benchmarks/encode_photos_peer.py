"""What encode_photos.py times Stoker against: diffusers behind a DataLoader, batched by bucket.

usage: encode_photos_peer.py FOLDER RESOLUTION DEVICE
"""

import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from diffusers import AutoencoderKL
from PIL import Image, ImageOps
from transformers import AutoTokenizer, T5EncoderModel

folder, resolution, device = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
dtype = torch.bfloat16 if device == "cuda" else torch.float32
BATCH = 4 if device == "cuda" else 2


def bucket(path):
    with Image.open(path) as image:
        stretch = (image.width / image.height) ** 0.5
    return round(resolution * stretch / 64) * 64, round(resolution / stretch / 64) * 64


def load(paths):
    pictures = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
    fitted = [ImageOps.fit(each, bucket(paths[0]), Image.Resampling.LANCZOS) for each in pictures]
    captions = [path.with_suffix(".txt").read_text() for path in paths]
    return torch.from_numpy(np.stack(fitted)), captions


@torch.no_grad()
def main():
    buckets = defaultdict(list)
    for path in sorted(folder.glob("*.jpg")):
        buckets[bucket(path)].append(path)
    groups = [
        paths[at : at + BATCH] for paths in buckets.values() for at in range(0, len(paths), BATCH)
    ]
    loader = torch.utils.data.DataLoader(
        sorted(groups),
        batch_size=None,
        collate_fn=load,
        num_workers=max(1, len(os.sched_getaffinity(0)) - 1),
        pin_memory=device == "cuda",
    )
    batches = iter(loader)
    vae = AutoencoderKL.from_pretrained("model/vae", torch_dtype=dtype).to(device)
    text_encoder = T5EncoderModel.from_pretrained("model/text_encoder", dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained("model/tokenizer")
    Path("encoded").mkdir()
    for number, (pixels, captions) in enumerate(batches):
        scaled = pixels.to(device, non_blocking=True).permute(0, 3, 1, 2) / 127.5 - 1
        latents = vae.encode(scaled.to(dtype).contiguous()).latent_dist.parameters
        texts = text_encoder(**tokenizer(captions, padding=True, return_tensors="pt").to(device))[0]
        columns = {
            name: [row.tobytes() for row in batch.float().cpu().numpy()]
            for name, batch in {"latent": latents, "text": texts}.items()
        }
        pq.write_table(pa.table(columns), f"encoded/{number}.parquet", compression="none")


if __name__ == "__main__":
    main()
