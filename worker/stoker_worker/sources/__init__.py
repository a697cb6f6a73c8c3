"""From the ways in which people keep their data to samples."""
