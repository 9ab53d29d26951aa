"""Recognises a model's pretrained weights under any path, without reading them whole."""

from xxhash import xxh3_64

from phalanx.errors import InputError
from phalanx.spec.model_source import ModelSource
from phalanx.spec.weights import find_weights

WINDOWS, WINDOW_BYTES = 16, 4096


def weights_digest(model: ModelSource) -> str | None:
    """A digest of each file's length and of evenly spaced windows. None if no weights can be read."""
    digest = xxh3_64()
    try:
        for path in sorted({stored.file for stored in find_weights(model).parameters.values()}):
            size = path.stat().st_size
            digest.update(str(size).encode())
            with path.open("rb") as file:
                for number in range(1, WINDOWS + 1):
                    file.seek(max(0, size * number // WINDOWS - WINDOW_BYTES))
                    digest.update(file.read(WINDOW_BYTES))
    except (InputError, OSError):
        return None
    return digest.hexdigest()
