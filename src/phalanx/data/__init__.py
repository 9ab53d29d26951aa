"""Text and token files as one stream of samples."""
