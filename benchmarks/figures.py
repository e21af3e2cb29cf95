"""Measure all that docs/speed.md shows, and rewrite its figures and its plots: make figures"""

import argparse
import json
import time
from importlib import import_module
from pathlib import Path

from benchmarks import pages, plot

JSON = Path(__file__).parent / "data" / "figures.json"
# Each is a module with measure(). Large products come last, since they throttle the card.
SECTIONS = (
    "call_cost",
    "layer",
    "neighbours",
    "decode",
    "act_order",
    "first_call",
    "loading",
    "model",
    "formats",
    "experts",
    "attention",
    "transformers_model",
    "products",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="*", choices=SECTIONS, default=SECTIONS, help="with none, it needs no GPU"
    )
    parser.add_argument("--json", type=Path, default=JSON)
    options = parser.parse_args()
    report = json.loads(options.json.read_text()) if options.json.exists() else {}
    for name in options.only:
        start, card = time.monotonic(), import_module("benchmarks.workload").card_name()
        if report.get("card", card) != card:  # A page shows one card's figures.
            report = {}
        report |= {"card": card, name: import_module(f"benchmarks.{name}").measure()}
        rounded = json.loads(
            json.dumps(report), parse_float=lambda text: float(f"{float(text):.4g}")
        )
        options.json.write_text(json.dumps(rounded).replace('{"suite"', '\n{"suite"') + "\n")
        print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    report = json.loads(options.json.read_text())
    if missing := [name for name in SECTIONS if name not in report]:
        parser.exit(
            1, f"The pages are unchanged, since {', '.join(missing)} must be measured too.\n"
        )
    for page in pages.PAGES:
        page.write_text(pages.rewritten(page.read_text(), report))
    plot.save(report, pages.ROOT / "docs")


if __name__ == "__main__":
    main()
