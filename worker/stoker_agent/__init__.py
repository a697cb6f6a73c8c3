"""A pod's main process: it runs the per-GPU processes and reports on them."""
