"""Figures as people read them."""


def size(count: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if count >= 2**power:
            return f"{count / 2**power:,.1f} {unit}"
    return f"{count / 2**10:.1f} KiB" if count else "0"


def duration(seconds: float) -> str:
    units = (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 1))
    unit, length = next(((unit, length) for unit, length, least in units if seconds >= least * length), ("us", 1e-6))
    return f"{figure(seconds / length)} {unit}"


def amount(count: float, prefixes: str = "kMBT") -> str:
    """8.03B, or with the prefixes "kMGTP", 8.03G."""
    power = next((power for power in range(len(prefixes), 0, -1) if count >= 0.9995 * 1000**power), 0)
    return figure(count / 1000**power) + (prefixes[power - 1] if power else "")


def rate(count: float, unit: str) -> str:
    text = amount(count, "kMGTP")
    return f"{text[:-1]} {text[-1]}{unit}/s" if text[-1].isalpha() else f"{text} {unit}/s"


def watts(count: float) -> str:
    return rate(count, "W").removesuffix("/s")


def figure(number: float) -> str:
    """Three digits, and never an exponent for a large number."""
    return f"{float(f'{number:.3g}'):,.0f}" if number >= 99.95 else f"{number:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
