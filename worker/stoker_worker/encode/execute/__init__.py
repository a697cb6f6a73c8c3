"""Doing it: decoding, the device, and staged files."""
