"""A checkpoint's life on disk: begun under another name, renamed into place whole, and renamed away to be deleted.

How the ranks' files become one manifest, without rank 0 reading every rank's index.
"""

import math
import shutil
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from phalanx.checkpoint.directory import REPLACED, checkpoints_folder, folder_name
from phalanx.checkpoint.format import (
    MANIFEST,
    Index,
    Manifest,
    RankFiles,
    TensorGroup,
    badly_covered,
    data_name,
    index_name,
)
from phalanx.checkpoint.metadata import CheckpointMetadata
from phalanx.errors import RunError
from phalanx.storage.claim import Claim, FolderLost
from phalanx.storage.fence import check_fence, check_writable
from phalanx.storage.files import checksum, compact, sync_folder, write_durably

_PARTIAL = ".partial-"


def shut_out_earlier_saves(run_dir: Path, fence: Path) -> None:
    """A rank that was cut off may have passed its fence and be about to commit. Its folder is no longer there."""
    unfinished = list(checkpoints_folder(run_dir).glob(f"{_PARTIAL}*"))
    check_fence(fence)
    for folder in unfinished:
        with suppress(OSError):
            folder.rename(_unused_name(folder.parent))


def begin(run_dir: Path, fence: Path | None = None, claim: Claim | None = None) -> Path:
    """Clears away what killed saves left, and makes an empty folder for the ranks to write into."""
    folder = checkpoints_folder(run_dir)
    folder.mkdir(parents=claim is None, exist_ok=True)
    sync_folder(run_dir)
    # Listed before the fence is checked, so that nothing here can be a later generation's.
    all_replaced, all_debris = list(folder.glob(f"step-*{REPLACED}")), list(folder.glob(f"{_PARTIAL}*"))
    check_writable(run_dir, claim, fence)
    for replaced in all_replaced:
        if replaced.with_suffix("").exists():
            discard(replaced)
        else:
            replaced.rename(replaced.with_suffix(""))
    for debris in all_debris:
        shutil.rmtree(debris, ignore_errors=True)
    partial = _unused_name(folder)
    partial.mkdir()
    return partial


def commit(partial: Path, manifest: Manifest, fence: Path | None = None, claim: Claim | None = None) -> Path:
    check_writable(partial.parents[1], claim, fence=None)
    write_durably(partial / MANIFEST, [manifest.sealed()])
    sync_folder(partial)
    final = partial.with_name(folder_name(manifest.step))
    replaced = final.with_suffix(REPLACED)
    check_writable(partial.parents[1], claim, fence)
    if final.exists():
        final.rename(replaced)
    partial.rename(final)
    sync_folder(final.parent)
    with suppress(OSError):  # Usually there is none. If it will not go, the next save tries again.
        discard(replaced)
    return final


def bytes_of_killed_saves(run_dir: Path) -> int:
    """What the next save frees before it writes."""
    with suppress(OSError):
        return sum(file.stat().st_size for file in checkpoints_folder(run_dir).glob(f"{_PARTIAL}*/*"))
    return 0


def abandon(partial: Path, claim: Claim | None) -> None:
    """Removes a save that failed, unless it lies in a folder that the job has lost."""
    with suppress(FolderLost):
        check_writable(partial.parents[1], claim, fence=None)
        shutil.rmtree(partial, ignore_errors=True)


def discard(folder: Path) -> None:
    shutil.rmtree(folder.rename(_unused_name(folder.parent)), ignore_errors=True)


def _unused_name(folder: Path) -> Path:
    return folder / f"{_PARTIAL}{uuid.uuid4().hex}"


class RankSaveReport(BaseModel):
    """What one rank tells rank 0. A rank that holds only copies writes no files."""

    error: str | None = None
    files: RankFiles | None = None
    boxes: dict[str, list[int]] = {}
    """Offset and size, under a digest of the names of the tensors of which this rank holds that box."""

    @classmethod
    def of(cls, index: Index, files: RankFiles) -> "RankSaveReport":
        return cls(files=files, boxes={digest: group.boxes[0][1:] for digest, group in _groups(index).items()})


def assemble(folder: Path, step: int, metadata: CheckpointMetadata, reports: list[RankSaveReport]) -> Manifest:
    """The manifest of the files in `folder`. Raises RunError unless they make a whole checkpoint."""
    ranks: dict[int, RankFiles] = {}
    groups: dict[str, TensorGroup] = {}
    if failed := [rank for rank, report in enumerate(reports) if report.error]:
        raise RunError(f"rank {failed[0]} could not write to {folder.parent}: {reports[failed[0]].error}")
    for rank, report in enumerate(reports):
        if report.files is None:
            continue
        if not (folder / data_name(rank)).exists():
            raise RunError(f"rank 0 cannot see rank {rank}'s file in {folder.parent}: every node must share run_dir")
        ranks[rank] = report.files
        if not report.boxes.keys() <= groups.keys():
            for digest, group in _groups(Index.model_validate_json((folder / index_name(rank)).read_bytes())).items():
                groups.setdefault(digest, group.model_copy(update={"boxes": []}))
        for digest, box in report.boxes.items():
            groups[digest].boxes.append([rank, *box])
    _check_cover(list(groups.values()))
    return Manifest(step=step, meta=metadata.to_json(), ranks=ranks, groups=list(groups.values()))


def _groups(index: Index) -> dict[str, TensorGroup]:
    names: dict[tuple[tuple[int, ...], ...], list[str]] = {}
    for name, entry in sorted(index.entries.items()):
        names.setdefault((entry.shape, entry.offset, entry.size), []).append(name)
    return {
        checksum(compact([shape, alike])): TensorGroup(names=alike, shape=shape, boxes=[[0, *offset, *size]])
        for (shape, offset, size), alike in names.items()
    }


def _check_cover(groups: list[TensorGroup]) -> None:
    held: Counter[tuple[str, tuple[int, ...]]] = Counter()
    for group in groups:
        values = sum(math.prod(box[1 + len(group.shape) :]) for box in group.boxes)
        held.update({(name, group.shape): values for name in group.names})
    for (name, shape), values in held.items():
        if values != math.prod(shape):
            raise RunError(f"the ranks saved {values:,} values of {name}, which has {math.prod(shape):,}")
    if overlapping := badly_covered(groups):
        raise RunError(f"the ranks saved some values of {overlapping} twice, and others not at all")
