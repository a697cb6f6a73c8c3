"""What every job's process has: its ranks, its device, and its hold on the output."""
