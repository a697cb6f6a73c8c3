"""Turns jobs into pods, or into local processes, and keeps their status true."""
