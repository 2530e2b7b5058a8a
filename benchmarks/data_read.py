"""The reader's speed in each format, beside the plainest loop that reads the same file and checks nothing."""

import argparse
import csv
import gzip
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics

import pyarrow
from pyarrow import ipc, parquet

from kubetron_trainer.data.readers import SourceReader


def json_lines(stream: Iterable[str]) -> Iterable[str]:
    return (json.loads(line)["text"] for line in stream)


def column(batches: Iterable[pyarrow.RecordBatch]) -> Iterable[str]:
    return (text for batch in batches for text in batch["text"].to_pylist())


BASELINES: dict[str, Callable[[Path], Iterable[str]]] = {
    "a.jsonl": lambda path: json_lines(path.open(encoding="utf-8")),
    "a.jsonl.gz": lambda path: json_lines(gzip.open(path, "rt", encoding="utf-8")),  # noqa: SIM115
    "a.jsonl.zst": lambda path: json_lines(io.TextIOWrapper(pyarrow.input_stream(path), "utf-8")),
    "a.json": lambda path: (record["text"] for record in json.loads(path.read_bytes())),
    "a.csv": lambda path: (row["text"] for row in csv.DictReader(path.open(encoding="utf-8", newline=""))),
    "a.parquet": lambda path: column(parquet.ParquetFile(path).iter_batches(1024)),
    "a.arrow": lambda path: column(ipc.open_stream(path)),
}


def write_inputs(folder: Path, texts: list[str]) -> None:
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    (folder / "a.jsonl").write_bytes(lines)
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    (folder / "a.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    (folder / "a.json").write_text(json.dumps(records))
    with (folder / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    table = pyarrow.Table.from_pylist(records)
    parquet.write_table(table, folder / "a.parquet", use_dictionary=False)
    with ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 1000)


def speed(read: Callable[[Path], Iterable[str]], path: Path, characters: int) -> float:
    """Millions of characters for each second of CPU, at the best of three."""
    times = []
    for _ in range(3):
        started = time.process_time()
        assert sum(map(len, read(path))) == characters
        times.append(time.process_time() - started)
    return characters / min(times) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=40)
    parser.add_argument("--length", type=int, default=3000, help="characters in each document")
    arguments = parser.parse_args()
    whole, length = "".join(topics.values()), arguments.length
    pieces = cycle(whole[start : start + length] for start in range(0, len(whole), length))
    texts = list(islice(pieces, arguments.megabytes * 10**6 // length))
    characters = sum(map(len, texts))
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name), texts)
        for file, baseline in BASELINES.items():
            ours, plain = (
                speed(read, Path(name, file), characters)
                for read in (
                    lambda path: (each.text for each in SourceReader(path).passages("text")),
                    baseline,
                )
            )
            print(f"{file:12} {ours:5.0f} MB/s, the plain loop {plain:5.0f} MB/s: {ours / plain:.2f}x")


if __name__ == "__main__":
    main()
