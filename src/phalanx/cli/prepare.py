"""`phalanx prepare`: text to token files."""

import json
import re
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from phalanx.cli.arguments import AsJson
from phalanx.cli.text import say
from phalanx.errors import InputError
from phalanx.runtime.process.signals import exit_on_sigterm


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Text, JSONL, Parquet or Arrow files, or globs. They may be compressed."
        ),
    ],
    tokenizer: Annotated[str, typer.Option(help="bytes, a tokenizer.json, a folder that holds one, or a hub name.")],
    out: Annotated[str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")],
    text_key: Annotated[str, typer.Option(help="The JSON field or the column that holds the text.")] = "text",
    eos: Annotated[bool, typer.Option(help="End each document with the tokenizer's EOS, if it has one.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace PREFIX.bin and PREFIX.idx.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tokenise text, JSONL, Parquet or Arrow into token files for training."""
    from phalanx.data.files import find_files
    from phalanx.data.text.prepare import prepare_tokens
    from phalanx.data.tokenizer import load_tokenizer

    prefix = Path(re.sub(r"\.(bin|idx)$", "", out)).expanduser()
    if out.endswith("/") or prefix.name in ("", ".."):
        raise InputError(f"--out {out} names a folder; give a prefix inside it, such as {prefix / 'train'}")
    files = [file for name in inputs for file in find_files(name)]
    loaded = load_tokenizer(tokenizer)
    if loaded.notice:
        print(loaded.notice, file=sys.stderr)
    exit_on_sigterm()
    meter = _Meter()
    try:
        done = prepare_tokens(
            files, loaded, prefix, text_key=text_key, append_eos=eos, overwrite=overwrite, on_progress=meter.show
        )
    finally:
        meter.clear()
    print(f"Tokenised {meter.total / 1e6:,.1f} MB in {meter.seconds:,.1f} s.", file=sys.stderr)
    if as_json:
        totals = {key: value for key, value in asdict(done).items() if key != "file_tokens"}
        print(json.dumps({"prefix": str(prefix), **totals, "vocab_size": loaded.vocab_size}))
    else:
        ending = "no EOS token" if done.eos is None else f"EOS token {done.eos}"
        if done.bos is not None:
            ending = f"BOS token {done.bos} and {ending}"
        counts = f"{done.tokens:,} {done.dtype} tokens in {done.documents:,} documents, with {ending}"
        say(f"Wrote {prefix}.bin and {prefix}.idx: {counts}.")
        if done.skipped:
            say(f"Rows skipped because their text is null: {done.skipped:,}.")


class _Meter:
    """Progress on standard error: one line that is redrawn on a terminal, and a line now and then in a log."""

    def __init__(self) -> None:
        self._live = sys.stderr.isatty()
        self._began = time.monotonic()
        self._due = 1.0
        self.total = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def show(self, done: int, total: int) -> None:
        seconds, self.total = self.seconds, total
        if seconds < self._due or not 0 < done <= total:
            return
        self._due = seconds + (0.2 if self._live else 10)
        line = (
            f"Tokenising: {done / total:.0%} of {total / 1e6:,.0f} MB, {done / seconds / 1e6:.1f} MB/s, "
            f"{seconds * (total - done) / done:,.0f} s left"
        )
        self.clear()
        print(line, end="" if self._live else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
