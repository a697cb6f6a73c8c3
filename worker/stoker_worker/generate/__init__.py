"""Runs a model on prompts."""
