"""Many processes on one model."""
