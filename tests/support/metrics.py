import json

TIMED = ("stepSeconds", "tokensPerSecond", "mfu", "peakMemoryGiB")  # which differ between equal runs


def read_log(folder):
    """Every whole line, also those of steps that were made again."""
    path = folder / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def read_metrics(folder):
    """Each step's last whole line, by step."""
    return {record["step"]: record for record in read_log(folder)}


def read_curve(folder):
    return [
        (step, record["loss"], record["gradNorm"]) for step, record in sorted(read_metrics(folder).items())
    ]
