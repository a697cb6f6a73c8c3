"""The TrainJob's worker."""
