"""The speed of `kubetron data prepare` on all cores, as a ratio to one process in the same run."""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import ByteLevelBPETokenizer

MEGABYTE = 10**6


def write_inputs(folder: Path, megabytes: int) -> None:
    """Python's language reference, over and over, and a tokenizer trained on it."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        topics.values(), 8000, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    tokenizer.save_model(str(folder))
    texts = cycle(topics.values())
    with (folder / "text.jsonl").open("w") as file:
        while file.tell() < megabytes * MEGABYTE:
            file.write(json.dumps({"text": next(texts)}) + "\n")


def time_command(folder: Path, workers: int) -> float:
    command = [sys.executable, "-c", "from kubetron.cli.app import main; main()", "data", "prepare"]
    options = ["--tokenizer=gpt2", f"--tokenizer-path={folder}", f"--workers={workers}", "--overwrite"]
    started = time.perf_counter()
    subprocess.run(
        [*command, folder / "text.jsonl", f"--output={folder / str(workers)}", *options],
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=60)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, arguments.megabytes)
        alone = time_command(folder, 1)
        together = time_command(folder, arguments.workers)
        for end in ("bin", "idx"):
            if not filecmp.cmp(folder / f"1.{end}", folder / f"{arguments.workers}.{end}", shallow=False):
                sys.exit(f"the .{end} files differ")
    print(f"1 process: {arguments.megabytes / alone:.1f} MB/s, start included")
    print(
        f"{arguments.workers} processes: {arguments.megabytes / together:.1f} MB/s, {alone / together:.2f}x"
    )


if __name__ == "__main__":
    main()
