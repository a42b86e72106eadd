"""Fine-tunes a Llama, saves halfway, and resumes from there on another number of ranks."""

import argparse
import re
import sys
import tempfile
import textwrap
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paddle_dtensor_ext as dtx
from llama import weights

STEPS, SAVE_AFTER, TOLERANCE = 4, 2, 1e-3


def launch(ranks, *arguments):
    """Runs run.py under Paddle's launcher, shows what rank 0 printed, and returns the losses by step."""
    script = Path(__file__).with_name("run.py")
    output = dtx.testing.run_ranks(script, ranks, args=arguments, timeout=3600, echo=False)[0]
    print(textwrap.indent(output, "  "), flush=True)
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  loss (\S+)", output)}


def find_folder(model):
    """None where the default model is out of reach. One that was asked for must be there."""
    try:
        folder = weights.find_folder(model or weights.HUB_MODEL)
        weights.read_config(folder)
    except Exception as error:  # The hub client's errors share no base.
        if model:
            sys.exit(f"Cannot use {model!r} as a folder or as a hub model: {error}")
        print(
            f"{weights.HUB_MODEL} is out of reach ({type(error).__name__}), so this runs a small random Llama."
        )
        return None
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a hub name or a folder (default: {weights.HUB_MODEL})")
    parser.add_argument("--ranks", type=int, default=2, help="how many ranks train first (default: 2)")
    arguments = parser.parse_args()
    if arguments.ranks < 1:
        parser.error("--ranks must be at least 1")
    folder = find_folder(arguments.model)
    common = [*([folder] if folder else []), "--steps", STEPS]
    first, second = arguments.ranks, 2 if arguments.ranks == 3 else 3

    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, f"step-{SAVE_AFTER}")
        print(f"Training on {first} rank{'s' * (first > 1)}", flush=True)
        unbroken = launch(first, *common, "--save", saved, "--save-after", SAVE_AFTER)
        print(f"Resuming the save on {second} ranks", flush=True)
        resumed = launch(second, *common, "--resume", saved)

    if not all(abs(resumed[step] - unbroken[step]) <= TOLERANCE for step in range(SAVE_AFTER + 1, STEPS + 1)):
        sys.exit(f"The resumed run's losses differ from the unbroken one's by more than {TOLERANCE}.")
    print(f"The two runs agree within {TOLERANCE}.")


if __name__ == "__main__":
    try:
        main()
    except dtx.DTensorError as error:
        sys.exit(str(error))
