"""Runs the demo's two jobs, then shows what the trained model draws beside the photos."""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageOps

HERE = Path(__file__).resolve().parent
SIDE = 128


def contact_sheet(photos, samples):
    sheet = Image.new("RGB", (SIDE * len(photos), 2 * SIDE))
    for column, files in enumerate(zip(photos, samples, strict=True)):
        for row, file in enumerate(files):
            sheet.paste(ImageOps.fit(Image.open(file), (SIDE, SIDE)), (SIDE * column, SIDE * row))
    return sheet


def latent_errors(folder):
    """How far plain diffusers, given the exported model and a caption, lands from its photo."""
    import diffusers
    import torch
    import transformers

    from stoker_worker.dataset import Dataset

    torch.set_num_threads(1)  # the model is tiny, and on a busy machine threads wait on each other
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "runs/demo/model")
    pipeline.set_progress_bar_config(disable=True)
    dataset = Dataset(str(folder / "encoded/demo"))
    for seed, example in enumerate(dataset.examples()):
        row = dataset.read_stored(example.variants[0])
        photo = row.tensors["vae_latent"].to_torch() * pipeline.vae.config.scaling_factor
        drawn = pipeline(
            row.caption,
            num_inference_steps=20,
            guidance_scale=1,
            generator=torch.Generator().manual_seed(seed),
            use_resolution_binning=False,
            clean_caption=False,
            output_type="latent",
        ).images[0]
        yield row.caption, float((drawn - photo).norm() / photo.norm())


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="The rest goes to `stoker run`.")
    parser.add_argument("--folder", type=Path, default=Path("build/demo"), help="to work in")
    options, rest = parser.parse_known_args()
    folder = options.folder.resolve()
    shutil.copytree(HERE / "photos", folder / "photos", dirs_exist_ok=True)
    command = [sys.executable, "-m", "stoker_cli", "run", HERE / "jobs.yaml", *rest]
    if code := subprocess.run(command, cwd=folder).returncode:
        sys.exit(code)

    print("\nEach caption's sample differs from its photo, as a latent, by")
    for caption, error in latent_errors(folder):
        print(f"  {error:6.1%}  {caption}")
    samples = max(folder.glob("runs/demo/samples/*"))
    sheet = contact_sheet(sorted(HERE.glob("photos/*.jpg")), sorted(samples.glob("*.png")))
    sheet.save(folder / "sheet.jpg", quality=92)
    print(f"The samples are in {samples}")
    print(f"The photos above their samples: {folder / 'sheet.jpg'}")


if __name__ == "__main__":
    main()
