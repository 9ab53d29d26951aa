"""Lets `python -m phalanx` run the `phalanx` command."""

from phalanx.cli.main import main

if __name__ == "__main__":
    main()
