"""Reads the documents of text files, and tokenises them."""
