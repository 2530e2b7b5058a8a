"""Install a list of conda-forge packages into a folder, on a machine that has no conda."""

import argparse
import asyncio
import os
import shutil
import sys
from pathlib import Path

import rattler
from rattler.exceptions import GatewayError, InstallerError, SolverError


def read_specs(path: Path) -> list[str]:
    lines = (line.partition("#")[0].strip() for line in path.read_text().splitlines())
    return [line for line in lines if line]


async def install(specs: list[str], prefix: Path, runs_at: Path | None) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    shutil.rmtree(prefix, ignore_errors=True)
    await rattler.install(records, prefix, alternative_target_prefix=runs_at, show_progress=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", type=Path, help="a file with one package a line")
    parser.add_argument("prefix", type=Path, help="the folder to fill; what it holds now is removed")
    parser.add_argument("--runs-at", type=Path, help="where that folder will be when its programs run")
    args = parser.parse_args()
    try:
        asyncio.run(install(read_specs(args.specs), args.prefix, args.runs_at))
    except (GatewayError, InstallerError, SolverError) as error:
        sys.exit(f"error: cannot install {args.specs} from conda-forge: {error}")
    os._exit(0)  # on a busy machine, one of rattler's threads can crash Python while it shuts down


if __name__ == "__main__":
    main()
