"""This package holds the commands' arguments and printing. What a command does lives in the package that it calls."""
