"""The layers of the fast VAE encoders. Activations are [frames, height, width, channels]."""
