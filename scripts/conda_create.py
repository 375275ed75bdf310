# /// script
# requires-python = ">=3.10"
# dependencies = ["py-rattler==0.30.0"]
# ///
"""Creates a conda-forge environment on a machine that has no conda. uv runs it."""

import argparse
import asyncio
import os
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def create(prefix: Path, cache: Path, packages: list[str]) -> None:
    records = await solve(
        ["conda-forge"],
        packages,
        gateway=Gateway(cache_dir=cache / "repodata"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache / "pkgs", execute_link_scripts=True, show_progress=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("cache", type=Path, help="the folder for downloads")
    parser.add_argument("packages", nargs="+")
    asyncio.run(create(**vars(parser.parse_args())))
    os._exit(0)  # rattler can crash once its work is done, so the shutdown is skipped.
