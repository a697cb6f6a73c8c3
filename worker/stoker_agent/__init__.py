"""A pod's main process: it runs the per-GPU processes and reports on them."""

from stoker_agent.reporting import report

__all__ = ["report"]
