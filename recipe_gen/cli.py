"""The `recipe-gen` command line. Exit codes: 0 fine, 1 findings or stale files, 2 bad input."""

import argparse
import gc
import importlib
import os
import re
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from recipe_gen import __version__
from recipe_gen.errors import InputError
from recipe_gen.urls import hide_credentials


class _OneValue(argparse.Action):
    """Refuses a second value, where argparse would drop the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest)
        if option_string and earlier is not self.default and earlier != values:
            parser.error(
                f"{option_string} takes one value, and was given {earlier} and {values}. "
                "Run the command once for each."
            )
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _OneValue)

    def error(self, message: str) -> NoReturn:
        super().error(hide_credentials(message))


def _lazy(module: str) -> Callable[[argparse.Namespace], int]:
    """Each command pays only for its own libraries."""

    def run(args: argparse.Namespace) -> int:
        # Loading them is most of a short command's time, and makes nothing to collect.
        gc.disable()
        command = importlib.import_module(f"recipe_gen.commands.{module}")
        gc.freeze()
        gc.enable()
        return int(command.run(args))

    return run


def _path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is a URL. Expected a file or a folder.")
    return Path(text)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s,;]+", text) or [text]


_TORCH_HELP, _ARCH_HELP = "keep to what this torch accepts", 'GPU archs, such as "8.0 9.0"'


def _render_flags(command: argparse.ArgumentParser, formats: str) -> None:
    add = command.add_argument
    lists = {
        "--cuda": ("V", "a CUDA version, or none for the CPU variant"),
        "--python": ("V", "a Python version"),
        "--platform": ("P", "linux-64, linux-aarch64, osx-64, osx-arm64 or win-64"),
    }
    for flag, (metavar, meaning) in lists.items():
        described = f"{meaning}; repeatable (default: the manifest's)"
        add(flag, action="extend", type=_words, metavar=metavar, help=described)
    add("--torch", metavar="V", help=_TORCH_HELP)
    add("--arch", dest="archs", action="append", metavar="LIST", help=_ARCH_HELP)
    add("--format", type=str.lower, metavar="F", help=f"{formats} (default: as last rendered)")
    add("-o", "--output", type=_path, metavar="DIR", help="default: the manifest's folder")
    add("--force", action="store_true", help="also overwrite files that were edited by hand")


def _sandbox_flag(command: argparse.ArgumentParser) -> None:
    meaning = "run the project's build scripts with no sandbox, with your files in their reach"
    command.add_argument("--no-sandbox", action="store_true", help=meaning)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="recipe-gen",
        description="Conda recipes that build CUDA extensions correctly on machines with no GPU.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def new(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        command.set_defaults(run=_lazy(name))
        return command

    project: dict[str, Any] = {"nargs": "?", "type": _path, "default": Path(), "metavar": "PROJECT"}
    project["help"] = "a manifest or its folder (default: .)"

    command = new("render", "write a recipe from a manifest")
    add = command.add_argument
    add("project", **project)
    _render_flags(command, "meta, v1 or debian")
    add("--check", action="store_true", help="write nothing; exit 1 with a diff if files are stale")
    add(
        "--staged",
        type=_path,
        metavar="CHECKOUT",
        help="write a submission into this clone of conda-forge's staged-recipes",
    )

    command = new("build", "build, test and audit a project's conda packages")
    sources = "a manifest, a folder, an sdist or NAME[==VERSION] (default: .)"
    command.add_argument("project", nargs="?", default=".", metavar="PROJECT", help=sources)
    _render_flags(command, "meta or v1")
    _sandbox_flag(command)

    command = new("update", "move to a new upstream release")
    add = command.add_argument
    add("project", **project)
    add("--to", metavar="VERSION", help="default: the newest stable release")
    _sandbox_flag(command)

    add = new("adopt", "add the op test and forcing to a recipe of your own").add_argument
    add("feedstock", type=_path, metavar="FEEDSTOCK", help="a feedstock, or its recipe's folder")
    add("--check", action="store_true", help="write nothing; exit 1 with a diff if work is left")
    add(
        "--runtime",
        choices=["carried", "required"],
        help="copy recipe-gen-runtime into the recipe, or depend on its package "
        "(default: as last adopted, or else carried)",
    )

    command = new("archs", "print TORCH_CUDA_ARCH_LIST for a CUDA version")
    add = command.add_argument
    add("--cuda", required=True, metavar="V", help="a CUDA version")
    add("--torch", metavar="V", help=_TORCH_HELP)
    add("--platform", default="linux-64", metavar="P", help="linux-64, linux-aarch64 or win-64")

    command = new("init", "write a manifest for a project")
    add = command.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a folder, an sdist, a URL or NAME[==VERSION]; its build scripts run in a sandbox",
    )
    add("-o", "--output", type=_path, default=Path(), metavar="DIR", help="default: .")
    add("--force", action="store_true", help="overwrite an existing manifest")
    _sandbox_flag(command)

    command = new("exec", "run a build command under the forced toolchain")
    add = command.add_argument
    vendor = command.add_mutually_exclusive_group().add_argument
    vendor("--cuda", metavar="V", help="stop unless nvcc is this release")
    vendor("--rocm", metavar="V", help="build for AMD GPUs; stop unless hipcc is this release")
    add("--arch", dest="archs", action="append", metavar="LIST", help=_ARCH_HELP)
    add(
        "--torch", metavar="V", help=f"{_TORCH_HELP} (default: the one installed beside recipe-gen)"
    )
    add("--fast", action="store_true", help="also make the build cheaper, with the same result")
    add("--no-audit", action="store_true", help="do not check the libraries and wheels it writes")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")

    command = new("audit", "judge a built package without loading it")
    add = command.add_argument
    add(
        "path",
        type=_path,
        metavar="PATH",
        help="a .conda, .tar.bz2, .whl, .deb, library, or a folder of any of them",
    )
    add("--arch", dest="archs", action="append", metavar="LIST", help=f"the promised {_ARCH_HELP}")
    add(
        "--manifest", type=_path, metavar="FILE", help="promises modules and archs; waives findings"
    )
    add("--cuda", metavar="V", help="which variant it is, if its metadata does not say")
    add("--prefix", type=_path, metavar="ENV", help="resolve its libraries and symbols there")
    add("--against", type=_path, metavar="OLD", help="list what it has lost since that build")
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", type=_path, metavar="FILE", help="also write the report as one page")

    command = new("explain", "name the cause of a failed build")
    command.add_argument("log", nargs="?", default="-", metavar="LOG", help="default: stdin")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except InputError as error:
        parser.exit(2, f"recipe-gen: {error}\n")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except OSError as error:
        name = hide_credentials(str(error.filename or "a file"))
        parser.exit(2, f"recipe-gen: cannot use {name}: {error.strerror}.\n")
