"""python -m benchmarks [SUITE...] [--peers NAME...] [--only TEXT] [-o DIR]"""

import argparse
from pathlib import Path

import torch

import benchmarks
import dsops
from benchmarks import cases, contenders, measure, report
from dsops._core import install

SUITES = {
    "gpu": (cases.gpu, measure.gpu_clock),
    "shapes": (cases.shapes, measure.gpu_clock),
    "views": (cases.views, measure.gpu_clock),
    "linear": (cases.linear, measure.gpu_clock),
    "layers": (cases.layers, measure.gpu_clock),
    "host": (cases.host, measure.host_clock),
    "cpu": (cases.cpu, measure.cpu_clock),
}


def _title(suite: str) -> str:
    where = f"{torch.get_num_threads()} threads, {install.import_shim('cpu').isa()}"
    if suite != "cpu":
        where = f"{torch.cuda.get_device_name()}, built with {install.build_record().toolkit}"
    return f"dsops {dsops.__version__}, {where}, torch {torch.__version__}"


def run(suite: str, peers: list[str], only: str, folder: Path | None) -> None:
    listed, clock = SUITES[suite]
    field = {"dsops": contenders.ours(), **{name: contenders.PEERS[name]() for name in peers}}
    field |= {"dense": contenders.dense()} if suite == "views" else {}
    field |= {"torch's int4": contenders.torch_int4()} if suite == "linear" else {}
    names = ["copy"] * (clock is measure.gpu_clock) + list(field)
    lines, results = [f"{_title(suite)}. Microseconds.\n", report.header(names)], {}
    print("", *lines, sep="\n")
    for case in listed():
        if only in f"{case.op}, {case.label}":
            results[case] = measure.measure(case, field, clock)
            lines.append(report.line(case, results[case], names))
            print(lines[-1], flush=True)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{suite}.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        if suite == "gpu":
            report.chart(results, names, _title(suite), folder / "gpu.svg")


def main() -> None:
    present = list(SUITES) if torch.cuda.is_available() else ["cpu"]
    parser = argparse.ArgumentParser("python -m benchmarks", description=benchmarks.__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: {' '.join(present)}")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(contenders.PEERS),
        help="default: all that are installed for the gpu suite, and eager for the others",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows that hold this text")
    parser.add_argument("-o", type=Path, metavar="DIR", help="write the tables and the chart here")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(present):
        parser.error(f"this machine can run {', '.join(present)}, not {', '.join(unknown)}")
    torch.manual_seed(0)
    for suite in args.suites or present:
        default = list(contenders.PEERS) if suite == "gpu" else ["eager"]
        run(suite, default if args.peers is None else args.peers, args.only, args.o)


if __name__ == "__main__":
    main()
