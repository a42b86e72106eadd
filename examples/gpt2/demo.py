"""Fine-tunes GPT-2, saves halfway, and resumes from there on another number of ranks."""

import argparse
import re
import sys
import tempfile
import textwrap
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import paddle_dtensor_ext as dtx
from gpt2 import weights

STEPS, SAVE_AFTER = 6, 3


def launch(ranks, *arguments):
    """Runs run.py under Paddle's launcher, shows what rank 0 printed, and returns the losses by step."""
    script = Path(__file__).with_name("run.py")
    output = dtx.testing.run_ranks(script, ranks, args=arguments, timeout=3600, echo=False)[0]
    print(textwrap.indent(output, "  "), flush=True)
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+)  loss (\S+)", output)}


def find_folder(model):
    try:
        folder = weights.find_folder(model)
        weights.read_config(folder)
    except Exception as error:  # The hub client's errors share no base.
        sys.exit(f"Cannot use {model!r} as a folder or as a hub model: {error}")
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder (default: a small random model, offline)")
    parser.add_argument("--ranks", type=int, default=2, help="how many ranks train first (default: 2)")
    arguments = parser.parse_args()
    if arguments.ranks < 1:
        parser.error("--ranks must be at least 1")
    common = [find_folder(arguments.model)] if arguments.model else []
    common += ["--steps", STEPS]
    # A float32 sum over 50,000 words rounds differently, by up to 5e-5, for each way of splitting them.
    tolerance = 1e-3 if arguments.model else 1e-4
    first, second = arguments.ranks, 2 if arguments.ranks == 3 else 3

    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, f"step-{SAVE_AFTER}")
        print(f"Training {arguments.model or 'a small GPT-2'} on {first} rank{'s' * (first > 1)}", flush=True)
        unbroken = launch(first, *common, "--save", saved, "--save-after", SAVE_AFTER)
        print(f"Resuming the save on {second} ranks", flush=True)
        resumed = launch(second, *common, "--resume", saved)

    print(f"step  {f'unbroken on {first}':>14}  {f'resumed on {second}':>14}")
    for step, loss in unbroken.items():
        print(f"{step:4}  {loss:14.6f}" + (f"  {resumed[step]:14.6f}" if step in resumed else ""))
    if not all(abs(resumed[step] - unbroken[step]) <= tolerance for step in range(SAVE_AFTER + 1, STEPS + 1)):
        sys.exit(f"The resumed run differs from the unbroken one by more than {tolerance}.")
    print(f"The two runs agree within {tolerance}.")


if __name__ == "__main__":
    try:
        main()
    except dtx.DTensorError as error:
        sys.exit(str(error))
