"""One decoder for every family, and Hugging Face weights in and out."""
