"""Runs jobs on this machine, with an agent process in place of each pod."""
