"""The speed of `kubetron data prepare`, as a ratio to datatrove and to one process, in the same run.

datatrove is no dependency: give `--datatrove` the Python of an environment that has it.
"""

import argparse
import filecmp
import json
import os
import resource
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from kubetron.recipe.schema.data import Tokenizer
from kubetron_trainer.data.tokenizer import load_tokenizer

MEGABYTE = 10**6
DOCUMENT_CHARACTERS = 6000
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer

folder, tokenizer, end = sys.argv[1:]
writer = MegatronDocumentTokenizer(f"{folder}/datatrove", tokenizer_name_or_path=tokenizer, eos_token=end)
LocalPipelineExecutor([JsonlReader(f"{folder}/text"), writer], logging_dir=f"{folder}/logs").run()
"""


def write_corpus(path: Path, megabytes: int, special: list[str]) -> float:
    """The descriptions and the source of the installed packages, with no document twice. Returns its size.

    Documents that spell a special token are left out, since datatrove takes that for the token.
    """
    site, seen = Path(sysconfig.get_path("purelib")), set()
    path.parent.mkdir()
    with path.open("w") as output:
        for file in [*sorted(site.glob("*.dist-info/METADATA")), *sorted(site.rglob("*.py"))]:
            text = file.read_text(errors="ignore")
            for start in range(0, len(text), DOCUMENT_CHARACTERS):
                document = text[start : start + DOCUMENT_CHARACTERS]
                if (
                    document.strip()
                    and document not in seen
                    and not any(each in document for each in special)
                ):
                    seen.add(document)
                    output.write(json.dumps({"text": document}) + "\n")
            if output.tell() >= megabytes * MEGABYTE:
                break
        return output.tell() / MEGABYTE


def timed(command: list[object], **variables: str) -> tuple[float, float]:
    """The seconds on the clock, and those of all cores."""
    before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=os.environ | variables)
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub id.")
    parser.add_argument("--datatrove", metavar="PYTHON")
    arguments = parser.parse_args()
    backend = load_tokenizer(Tokenizer(type="huggingface", path=arguments.tokenizer)).backend
    special = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = write_corpus(folder / "text" / "text.jsonl", arguments.megabytes, special)
        command = [sys.executable, "-c", "from kubetron.cli.app import main; main()", "data", "prepare"]
        command += [folder / "text", f"--tokenizer-path={arguments.tokenizer}"]
        times, outputs = {}, []
        for workers in sorted({1, os.cpu_count() or 1}):
            options = [f"--workers={workers}", f"--output={folder}/{workers}"]
            # With an empty cache of rules, as at a first use.
            times[f"--workers={workers}"] = timed(
                command + options, HF_ASSETS_CACHE=f"{folder}/rules-{workers}"
            )
            outputs.append(folder / f"{workers}.bin")
        if arguments.datatrove:
            end = json.loads((folder / "1.kubetron.json").read_text())["documents"]["documentEnd"]
            backend.save(rules := f"{folder}/tokenizer.json")  # AutoTokenizer's, which the hub's may not be
            times["datatrove"] = timed([arguments.datatrove, "-c", DATATROVE, folder, rules, end])
            outputs += folder.glob("datatrove/*.bin")
        if not all(filecmp.cmp(outputs[0], other, shallow=False) for other in outputs):
            sys.exit("the .bin files differ")
    slowest = times.get("datatrove", times["--workers=1"])
    print(f"{size:.0f} MB, start included; {len(outputs)} equal .bin files")
    for side, (clock, cores) in times.items():
        print(
            f"{side}: {clock:.1f} s, {slowest[0] / clock:.2f}x; CPU {cores:.1f} s, {slowest[1] / cores:.2f}x"
        )


if __name__ == "__main__":
    main()
