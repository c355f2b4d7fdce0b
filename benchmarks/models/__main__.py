"""python -m benchmarks.models [SUITE...] [--ways WAY...]"""

import argparse

import torch

from benchmarks.models import decode, quantizing, train, ways

SUITES = {
    "cpu": decode.on_the_cpu,
    "host": decode.host_time,
    "generate": decode.generate,
    "graph": decode.in_a_graph,
    "experts": decode.experts_in_a_graph,
    "quantize": quantizing.table,
    "train": train.whole_model,
    "layers": train.wide_layers,
}
TRAINING_SUITES = ("train", "layers")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"of {', '.join(SUITES)}; default: this machine's"
    )
    parser.add_argument(
        "--ways", nargs="+", choices=list(ways.ALL_WAYS), default=list(ways.ALL_WAYS)
    )
    args = parser.parse_args()
    present = list(SUITES) if torch.cuda.is_available() else ["cpu", "host"]
    if unknown := set(args.suites) - set(present):
        parser.error(f"this machine can run {', '.join(present)}, not {', '.join(unknown)}")
    for suite in (name for name in present if name in (args.suites or present[2:] or present)):
        print()
        known_ways = ways.ALL_WAYS if suite in TRAINING_SUITES else ways.WAYS
        for index, row in enumerate(SUITES[suite]([way for way in known_ways if way in args.ways])):
            print(f"| {' | '.join(row)} |", flush=True)
            if index == 0:
                print(f"|---|{'--:|' * (len(row) - 1)}")


if __name__ == "__main__":
    main()
