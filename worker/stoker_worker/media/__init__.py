"""Video and image files to pixels."""
