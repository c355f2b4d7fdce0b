"""The `dsops` command."""

import argparse
from collections.abc import Sequence

import torch

import dsops
from dsops import _selftest
from dsops._core import install


def _gpus() -> list[str]:
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())]


def _launch_error(device: str) -> str | None:
    """Why the kernels do not run on a device. The driver decides, so this launches one."""
    try:
        dsops.quantize(torch.ones(8, device=device))
    except RuntimeError as error:
        return str(error)
    return None


def _report_library(backend: str, record: install.BuildRecord) -> bool:
    """Returns whether the library loads."""
    print(f"\nlibdsops_{backend}")
    print(f"  backend  {backend}")
    try:
        shim = install.import_shim(backend)
    except RuntimeError as error:
        print(f"  BROKEN   {error}")
        return False
    if backend == "cpu":
        print(f"  isa      {shim.isa()} (chosen at run time)")
    else:
        print(f"  toolkit  {record.toolkit}")
        print(f"  archs    {';'.join(record.archs)}")
    library = record.libraries[backend]
    flags = [flag for flag in library.flags if not flag.startswith(("-gencode", "--offload-arch"))]
    print(f"  flags    {' '.join(flags)} ({library.quantizer_flag} for the quantizer)")
    return True


def _report_gpu(device: str) -> None:
    arch = install.gpu_arch(torch.device(device).index)
    error = _launch_error(device)
    verdict = f"NOT COVERED. {error}" if error else "covered"
    print(f"{device} {torch.cuda.get_device_name(device)} (arch {arch}): {verdict}")


def report() -> int:
    """show each native library, and whether this machine's GPUs are covered"""
    record = install.build_record()
    print(f"dsops {dsops.__version__} on torch {torch.__version__}")
    status = 0
    for backend in record.libraries:
        if not _report_library(backend, record):
            status = 1
    print()
    for device in _gpus():
        _report_gpu(device)
    if not _gpus():
        print("torch sees no GPU on this machine.")
    return status


def _test_device(device: str) -> bool:
    """Returns whether nothing failed."""
    if device != "cpu" and install.build_record().backend == "cpu":
        print(f"{device}: not tested. {_launch_error(device)}")
        return True
    if launch_error := _launch_error(device):
        print(f"{device}: FAILED. {launch_error}")
        return False
    passed = failed = 0
    for label, check in _selftest.checks(device):
        try:
            check()
            passed += 1
        except (AssertionError, AttributeError, RuntimeError) as error:
            one_line = " ".join(str(error).split())
            print(f"{device}: FAILED {label}: {one_line}")
            failed += 1
    print(f"{device}: {passed} checks passed, {failed} failed")
    return failed == 0


def selftest() -> int:
    """check every op against its plain-torch reference on every device present"""
    outcomes = [_test_device(device) for device in ("cpu", *_gpus())]
    return 0 if all(outcomes) else 1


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
