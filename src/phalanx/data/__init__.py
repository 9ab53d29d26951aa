"""The data loader turns text and token files into one stream of samples, which are addressed by number."""
