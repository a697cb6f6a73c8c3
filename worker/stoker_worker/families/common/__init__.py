"""What the families share: their base class, text encoders and token layouts."""
