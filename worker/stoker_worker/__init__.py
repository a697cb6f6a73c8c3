"""What runs on each GPU: encoding and training."""
