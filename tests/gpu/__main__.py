"""`python -m tests.gpu [PART...] [-k WORDS]` runs those parts, or all, and goes on after a failure.

Figures and failures are printed as they come, so a part that is cut short loses none.
"""

import argparse
import os
import re
import sys
import time

import pytest

FIGURE = re.compile(r"^(?:collective|error|gap|memory|restart|save) .*", re.MULTILINE)
# What each selects, and the cores that one of its cases takes. With None, a case has the GPU to itself.
PARTS = {
    "collectives": ("test_collectives.py", None),
    "dense": ("test_dense", 3),
    "faults": ("test_gang.py", 4),
    "full-size": ("test_full_size.py", None),
    "documents": ("test_documents", 3),
    "experts": ("test_experts", 3),
    "sharded-and-tuning": ("test_layouts.py and (test_sharded or test_tuning)", 3),
    "expert-overlap": ("test_schedule", 3),
    "one-rank": ("not (collectives.py or layouts.py or gang.py or full_size.py or memory.py)", 2),
    "memory-llama3": ("test_memory.py and llama3_", None),
    "memory-others": ("test_memory.py and not llama3_", None),
}


class LiveReport:
    def pytest_runtest_logreport(self, report):
        case = report.nodeid.partition("::")[2]
        if report.when == "call":
            for figure in FIGURE.findall(report.capstdout):
                print(f"\n{figure}  # {case}, {report.duration:.0f} s", flush=True)
        if report.failed:
            output = report.capstdout[-3000:] + report.capstderr[-3000:]
            print(f"\nFAILED {case}\n{output}\n{report.longreprtext[-3000:]}", flush=True)


def run_part(name, words):
    selection, cores = PARTS[name]
    workers = max(1, len(os.sched_getaffinity(0)) // cores) if cores else 1
    chosen = ["tests/gpu", "-m", "", "-k", f"({selection}) and ({words})"]
    options = ["-n", str(workers), "--maxschedchunk=1", "-q", "--tb=short", "--show-capture=no"]
    began = time.monotonic()
    code = pytest.main([*chosen, *options], [LiveReport()])
    print(f"part {name}: {code.name}, in {time.monotonic() - began:.0f} s", flush=True)
    return code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("-k", default="test", metavar="WORDS", help="only these cases, as pytest's -k")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is no part; choose from {', '.join(PARTS)}")
    failures = [run_part(name, arguments.k) for name in arguments.parts or PARTS]
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
