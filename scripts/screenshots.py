"""Pictures of the page, from simulated jobs: `python -m scripts.screenshots [--all FOLDER]`."""

import argparse
import tempfile
from pathlib import Path

from lab.sim import JobSpec, simulate
from rankwatch.cli.commands.analyze import judge_with_page
from rankwatch.rules import Rules
from rankwatch.streams.offline import Offline
from tests.support.browser import Tab, chromium

IMAGES = Path(__file__).parents[1] / "docs" / "images"
JOBS = {
    "hang": (JobSpec(job="llama-70b", tp=2, dp=4, ranks_per_host=4, step_s=2.0), "frozen"),
    "hang-4096": (JobSpec(job="llama-405b", tp=8, dp=512, step_s=2.0), "frozen"),
    "straggler": (JobSpec(job="mixtral", tp=2, pp=2, dp=16, microbatches=2), "straggler"),
    "deadlock": (JobSpec(job="gpt-small", tp=2, dp=4), "deadlock"),
}
VIEWS = {
    "": {"width": 1200, "height": 572},
    "-dark": {"width": 1200, "height": 700, "color_scheme": "dark"},
    "-phone": {"width": 390, "height": 800},
}


def write_page(name: str, folder: Path) -> Path:
    spec, fault = JOBS[name]
    run = simulate(spec, fault, seed=2)
    _, page = judge_with_page(run.slices(), Offline(lambda job: Rules()))
    path = folder.resolve() / f"{name}.html"
    path.write_bytes(page)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", type=Path, metavar="FOLDER", help="every job and view, whole")
    everything = parser.parse_args().all
    folder = everything or IMAGES
    folder.mkdir(parents=True, exist_ok=True)
    with chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        for name in JOBS if everything else ["hang"]:
            page = write_page(name, everything or Path(scratch))
            for view in VIEWS if everything else [""]:
                tab = Tab(browser, **VIEWS[view])
                tab.page.goto(page.as_uri())
                tab.wait_for(".strip")
                tab.page.screenshot(path=folder / f"{name}{view}.png", full_page=bool(everything))
                tab.page.close()
                print(folder / f"{name}{view}.png", *tab.errors, flush=True)


if __name__ == "__main__":
    main()
