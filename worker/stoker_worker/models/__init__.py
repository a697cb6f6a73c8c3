"""Finding, loading and running the model families."""
