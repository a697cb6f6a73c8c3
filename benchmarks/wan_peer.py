"""What wan_clips.py times Stoker against: a careful hand-written loop, with threaded decoding.

usage: wan_peer.py {diffusers,compiled,diffsynth} FOLDER FRAMESxHxW DEVICE
"""

import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoTokenizer, UMT5EncoderModel

peer, folder, shape, device = sys.argv[1:]
frames, height, width = map(int, shape.split("x"))
dtype = torch.bfloat16 if device == "cuda" else torch.float32


def load_vae():
    if peer == "diffsynth":
        # This module alone, since the rest of the package needs torchvision. Its weights stay
        # as initialised, which spares it the time to load them.
        package = Path(find_spec("diffsynth").origin).parent
        vae = runpy.run_path(str(package / "models/wan_video_vae.py"))["WanVideoVAE"]()
        vae.to(device, dtype)
        return lambda video: vae.single_encode(video, device)
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan.from_pretrained("wan/vae", torch_dtype=dtype).to(device)
    if peer == "compiled":
        vae.encoder.compile(dynamic=False)
    return lambda video: vae.encode(video).latent_dist.mean


def decode(path):
    with av.open(path) as container:
        pictures = islice(container.decode(video=0), frames)
        size = {"width": width, "height": height}
        return np.stack([picture.to_ndarray(format="rgb24", **size) for picture in pictures])


@torch.inference_mode()
def main():
    encode, tokenizer = load_vae(), AutoTokenizer.from_pretrained("wan/tokenizer")
    text_encoder = UMT5EncoderModel.from_pretrained("wan/text_encoder", dtype=dtype).to(device)
    paths = sorted(Path(folder).glob("*.mp4"))
    schema = pa.schema({"id": pa.string(), "latent": pa.binary(), "text": pa.binary()})
    with ThreadPoolExecutor(4) as pool, pq.ParquetWriter("peer.parquet", schema) as writer:
        for path, pixels in zip(paths, pool.map(decode, paths), strict=True):
            video = torch.from_numpy(pixels).to(device).permute(3, 0, 1, 2)[None]
            latent = encode((video / 127.5 - 1).to(dtype).contiguous())
            tokens = tokenizer(path.with_suffix(".txt").read_text(), return_tensors="pt")
            text = text_encoder(tokens.input_ids.to(device)).last_hidden_state
            data = [[tensor.float().cpu().numpy().tobytes()] for tensor in (latent, text)]
            writer.write_table(pa.table([[path.name], *data], schema=schema))


main()
