"""The EncodeJob's worker."""
