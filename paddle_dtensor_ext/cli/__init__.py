"""The `paddle-dtensor` command. Only `build` and `doctor` need Paddle."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ..errors import DTensorError
from ..storage.exporting import FORMATS
from . import checkpoints, diffing, environment
from .output import FAULT, byte_count, json_object, printable, tolerance

_EXIT_CODES = (
    "exit codes: 0 success; 1 verify found damage, or diff a difference; 2 the command could not do its work"
)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    command, run = options.pop("command"), options.pop("run")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            code = run(**options)
        sys.stdout.flush()
        return code
    except DTensorError as error:
        lines = map(printable, str(error).splitlines())
        print(f"paddle-dtensor {command}: " + "\n".join(lines), file=sys.stderr)
        return FAULT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails again.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="paddle-dtensor",
        description="Work with checkpoints, and check this installation.",
        epilog=_EXIT_CODES,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        return command

    path_help = "a checkpoint's file or folder, in any format: a path or a URL"
    inspect = add("inspect", checkpoints.inspect, "list a checkpoint's tensors and values, from its headers")
    inspect.add_argument("path", help=path_help)
    inspect.add_argument(
        "--json",
        dest="as_json",
        action="store_true",
        help="print one object: format, elements, bytes, tensors, values, skipped",
    )

    verify = add("verify", checkpoints.verify, "read every tensor, and check its hashes where there are any")
    verify.add_argument("path", help=path_help)

    diff = add("diff", diffing.diff, "compare two checkpoints, whatever their formats and layouts")
    diff.epilog = (
        "Floats match if abs(first - second) <= atol + rtol * abs(second), and NaN equals NaN. "
        "Integers and plain values must be equal."
    )
    diff.add_argument("first", help=path_help)
    diff.add_argument("second", help="the checkpoint to compare it with")
    diff.add_argument(
        "--atol", type=tolerance, default=0.0, help="absolute tolerance for floats (default: 0)"
    )
    diff.add_argument(
        "--rtol", type=tolerance, default=0.0, help="tolerance relative to the second (default: 0)"
    )
    diff.add_argument(
        "--ignore-dtype", action="store_true", help="compare floats of different types by value"
    )
    diff.add_argument("--tensors-only", action="store_true", help="leave plain values out")

    convert = add("convert", checkpoints.convert, "write a checkpoint's tensors as safetensors or .pdparams")
    convert.epilog = (
        "Plain values are left out, and named on standard error. A cast that overflows writes nothing. "
        "In a folder, the replaced model's files are removed and others stay. The target may be the source, "
        "if that holds only tensors."
    )
    convert.add_argument("source", help=path_help)
    convert.add_argument("target", help="a .safetensors or .pdparams file, or else a folder")
    convert.add_argument(
        "--format", choices=FORMATS, help="default: the target's extension, else safetensors"
    )
    convert.add_argument("--dtype", help="cast floating-point tensors, for example to bfloat16")
    convert.add_argument("--prefix", default="", help="take only the keys that start so, and drop that start")
    convert.add_argument(
        "--max-shard-size", type=byte_count, metavar="SIZE", help="per file of a folder (default: 5GB)"
    )
    convert.add_argument("--force", action="store_true", help="replace an existing target")

    convert.add_argument("--like", help="the model whose config and tokenizer go along (default: the source)")
    for command in (inspect, verify, diff, convert):
        command.add_argument(
            "--storage-options",
            dest="options",
            type=json_object,
            metavar="JSON",
            help="for the URLs' file system",
        )

    add("build", environment.build, "compile the native module ahead of time")
    add("doctor", environment.doctor, "show the Paddle build, the compiler, and what is missing")
    return parser
