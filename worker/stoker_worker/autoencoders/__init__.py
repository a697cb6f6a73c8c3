"""VAEs: pixels to latents and back."""
