"""Real bridge processes that meet a fault, against a real server.

    python -m benchmarks.faults [--runs 1000] [--seed 0]

After each run another process opens the same cache, and must find the right model, bit for bit. The bridge's figures
in the docs say which is right for each fault. The exit status is 1 if any run falls short.
"""

import argparse
import os
import random
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.faults.interruptions import FAULTS, NEW, OLD, Interruptions
from benchmarks.faults.situations import SITUATIONS
from tests.bridge.app import App
from tests.bridge.proxy import proxying
from tests.servers import serving


def experiments(server, other_server, proxy, folder):
    """For each fault, a function from the number of its run and a random generator to an `Outcome`."""

    def app(name, server=server, url=server.url):
        (folder / name).mkdir(exist_ok=True)
        return App(server, url, name, folder / name)

    interruptions = Interruptions(app("interrupted", url=proxy.url), proxy)
    elsewhere = partial(app, server=other_server, url=other_server.url)
    return {fault: partial(interruptions.run, fault) for fault in FAULTS} | {
        fault: prepare(app(name := fault.replace(" ", "-")), elsewhere(name)) for fault, prepare in SITUATIONS.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    counts = {fault: Counter() for fault in (*FAULTS, *SITUATIONS)}
    with TemporaryDirectory() as name:
        folder, os.environ["XDG_STATE_HOME"] = Path(name), name
        (folder / "other").mkdir()
        with serving(folder) as server, serving(folder / "other") as other, proxying(server.url) as proxy:
            runs = list(experiments(server, other, proxy, folder).items())
            for number in range(arguments.runs):
                turn, index = divmod(number, len(runs))
                fault, run = runs[index]
                release, struck, wrong = run(turn + index, random.Random(f"{arguments.seed}/{number}"))
                counts[fault].update(["runs", "wrong" if wrong else release, *["struck"] * struck])
                proxy.exchanges.clear()
                if wrong:
                    print(f"run {number}, {fault}: {wrong}", flush=True)
                if number % 100 == 99:
                    print(f"{number + 1} runs done", file=sys.stderr, flush=True)
    counts["all"] = sum(counts.values(), Counter())
    print("| Fault | Runs | Fault set off | On the old model | On the new | Still none | Wrong |\n" + "|---" * 7 + "|")
    for fault, count in counts.items():
        print(f"| {fault} |", *(f"{count[key]} |" for key in ("runs", "struck", OLD, NEW, None, "wrong")))
    return 1 if counts["all"]["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
