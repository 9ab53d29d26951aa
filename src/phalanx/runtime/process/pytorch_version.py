"""Holds the releases of PyTorch that Phalanx has been tried on. `pyproject.toml` states the same range."""

from phalanx.errors import InputError

OLDEST, NEWEST = (2, 11), (2, 14)
SUPPORTED = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"


def check_pytorch_version(version: str) -> None:
    """Refuses a release of PyTorch that Phalanx has not been tried on.

    Only the first two numbers count, so a vendor's build such as 2.12.0a0+1a2b3c is taken for 2.12.
    """
    major, minor = map(int, version.split(".")[:2])
    if not OLDEST <= (major, minor) <= NEWEST:
        raise InputError(
            f"This is PyTorch {version}, and Phalanx has been tried only on {SUPPORTED}. It uses private interfaces, "
            f"so other releases are refused. Run: pip install 'torch=={NEWEST[0]}.{NEWEST[1]}.*'"
        )
