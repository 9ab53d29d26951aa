"""Reading text files, and tokenising them."""
