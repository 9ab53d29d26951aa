"""Formats sizes, times, rates and counts as people read them."""


def size(count: float) -> str:
    """Formats a number of bytes, such as `1.5 GiB`."""
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count / 2**10:.1f} KiB" if count else "0"


def duration(seconds: float) -> str:
    """Formats a time in the largest unit that suits it, such as `90 s` or `3.5 days`."""
    for unit, length, fewest in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1)):
        if seconds >= fewest * length:
            return f"{figure(seconds / length)} {unit}"
    return f"{figure(seconds / 1e-6)} us"


def amount(count: float) -> str:
    """Formats a count of tokens, parameters or dollars, such as `8.03B`."""
    digits, prefix = _with_prefix(count, "kMBT")
    return digits + prefix


def rate(count: float, unit: str) -> str:
    """Formats a rate with an SI prefix, such as `450 GB/s`."""
    digits, prefix = _with_prefix(count, "kMGTP")
    return f"{digits} {prefix}{unit}/s"


def watts(count: float) -> str:
    return rate(count, "W").removesuffix("/s")


def figure(number: float) -> str:
    """Formats a number with three significant digits, and never with an exponent if it is large."""
    rounded = f"{number:.3g}"
    return f"{float(rounded):,.0f}" if number >= 99.95 else rounded


def counted(count: int, noun: str) -> str:
    """Formats a number with its noun, such as `1 rank` or `1,024 ranks`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _with_prefix(count: float, prefixes: str) -> tuple[str, str]:
    """Returns a count's digits and its prefix. `prefixes` are those of a thousand, a million and so on. A count that
    rounds up to one of them takes it.
    """
    for power in range(len(prefixes), 0, -1):
        if count >= 0.9995 * 1000**power:
            return figure(count / 1000**power), prefixes[power - 1]
    return figure(count), ""
