"""The diffusion task: a denoiser or its LoRA, trained on encoded datasets."""
