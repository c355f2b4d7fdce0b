"""The `dsops` command."""

import argparse
from collections.abc import Sequence

import torch

import dsops
from dsops import _selftest
from dsops._core import install as _install


def _gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _problem(device: str) -> str | None:
    """Why the kernels do not run on a device. The driver decides, so this launches one."""
    try:
        dsops.quantize(torch.ones(8, device=device))
    except RuntimeError as error:
        return str(error)
    return None


def report() -> int:
    """show each native library, and whether this machine's GPUs are covered"""
    built, status = _install.record(), 0
    print(f"dsops {dsops.__version__} on torch {torch.__version__}")
    for backend, library in built["libraries"].items():
        print(f"\nlibdsops_{backend}\n  backend  {backend}")
        try:
            native = _install.load(backend)
        except RuntimeError as error:
            print(f"  BROKEN   {error}")
            status = 1
            continue
        if backend == "cpu":
            print(f"  isa      {native.isa()} (chosen at run time)")
        else:
            print(f"  toolkit  {built['toolkit']}\n  archs    {';'.join(built['archs'])}")
        flags = (f for f in library["flags"] if not f.startswith(("-gencode", "--offload-arch")))
        print(f"  flags    {' '.join(flags)} ({library['quantizer']} for the quantizer)")
    print()
    for device in _gpus():
        arch = _install.arch_of(torch.device(device).index)
        problem = _problem(device)
        verdict = f"NOT COVERED. {problem}" if problem else "covered"
        print(f"{device} {torch.cuda.get_device_name(device)} (arch {arch}): {verdict}")
    if not _gpus():
        print("torch sees no GPU on this machine.")
    return status


def selftest() -> int:
    """check every op against its plain-torch reference on every device present"""
    failures = 0
    for device in ["cpu", *_gpus()]:
        if device != "cpu" and _install.record()["backend"] == "cpu":
            print(f"{device}: not tested. {_problem(device)}")
            continue
        if problem := _problem(device):
            print(f"{device}: FAILED. {problem}")
            failures += 1
            continue
        passed = failed = 0
        for label, check in _selftest.checks(device):
            try:
                check()
                passed += 1
            except (AssertionError, AttributeError, RuntimeError) as error:
                print(f"{device}: FAILED {label}: {' '.join(str(error).split())}")
                failed += 1
        print(f"{device}: {passed} checks passed, {failed} failed")
        failures += failed
    return 1 if failures else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dsops", description=dsops.__doc__)
    parser.add_argument("--version", action="version", version=dsops.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (report, selftest):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    run = parser.parse_args(argv).run
    try:
        return int(run())
    except (RuntimeError, ValueError) as error:
        parser.exit(2, f"dsops: {error}\n")
