"""A diffusion model apart from any job: its encoders, objective, sampler and LoRA files."""
