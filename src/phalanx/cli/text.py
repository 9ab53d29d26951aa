"""Prints a command's answer."""

import json
import sys
from typing import Any

from phalanx.events.terminal import printable


def say(text: str, aside: bool = False) -> None:
    """Prints text safely. With `aside` it goes to standard error, as when standard output is kept for JSON."""
    stream = sys.stderr if aside else sys.stdout
    print(printable(text, stream.encoding), file=stream, flush=True)


def print_json(answer: dict[str, Any]) -> None:
    print(json.dumps(answer), flush=True)
