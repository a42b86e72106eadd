"""Loads GPT-2 as shards, generates text, and fine-tunes it for a few steps.

python -m paddle.distributed.launch --nproc_per_node 2 examples/gpt2/run.py [MODEL]
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_dtensor_ext as dtx
from gpt2 import text, weights
from gpt2.dense import DenseGPT2
from gpt2.model import build, make_mesh
from gpt2.training import make_optimizer, share_weights, to_static, train_step

NEW_TOKENS = 8
TOLERANCE = 1e-4
MIB = 2**20


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        help="a hub name or a folder (default: a small random model, checked against dense)",
    )
    add("--data-ranks", type=int, default=1, help="size of the mesh's data axis (default: 1)")
    add("--steps", type=int, default=6, help="the step to stop after (default: 6)")
    add("--learning-rate", type=float, help="default: 5e-5, or 1e-2 for the small model")
    add("--save", type=Path, metavar="FOLDER", help="save the model and the optimizer there")
    add("--save-after", type=int, metavar="STEP", help="when to save (default: after the last step)")
    add("--static", action="store_true", help="fine-tune under dist.to_static (Paddle 3)")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--resume", type=Path, metavar="FOLDER", help="go on from a save, on any mesh")
    start.add_argument(
        "--from-scratch", action="store_true", help="initialise the weights instead of loading"
    )
    arguments = parser.parse_args()
    if arguments.data_ranks < 1 or dist.get_world_size() % arguments.data_ranks:
        parser.error(f"--data-ranks must divide the number of ranks, {dist.get_world_size()}")
    if arguments.save_after is not None and not (
        arguments.save and 0 < arguments.save_after <= arguments.steps
    ):
        parser.error("--save-after needs --save, and a step from 1 to --steps")
    return arguments


def say(line=""):
    if dist.get_rank() == 0:
        print(line, flush=True)


def show_prompt(model, dense, tokenizer):
    prompt = tokenizer.encode(text.PROMPT)
    continuation = model.generate(prompt, NEW_TOKENS)
    say(f"  text  {text.PROMPT} |{tokenizer.decode(continuation)}".replace("\n", "\\n"))
    rows = np.array([prompt] * model.mesh.shape[0])
    with paddle.no_grad():
        say(f"  loss  {describe_loss(model.loss(rows), dense and dense.loss(rows))}")
    if dense and dense.generate(prompt, NEW_TOKENS) != continuation:
        sys.exit("The dense model continues the prompt differently.")


def describe_loss(loss, dense_loss):
    # A static program returns an array, and Paddle 2.6 cannot take the item of a DistTensor.
    value = (dtx.full_tensor(loss) if isinstance(loss, paddle.Tensor) else loss).item()
    if dense_loss is None:
        return f"{value:.6f}"
    if not abs(value - dense_loss.item()) <= TOLERANCE:
        sys.exit(f"The loss is {value}, but the dense model's is {dense_loss.item()}.")
    return f"{value:.6f}  (dense: {dense_loss.item():.6f})"


def show_memory(model):
    whole = sum(4 * np.prod(p.shape) for p in model.parameters())
    held = sum(4 * dtx.get_tensor(p).numel() for p in model.parameters())
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    ranks = dist.ProcessMesh(list(range(dist.get_world_size())))
    figures = dtx.dtensor_from_local(paddle.to_tensor([[held, peak]]), ranks, [dist.Shard(0)])
    for rank, (held, peak) in enumerate(dtx.full_tensor(figures).tolist()):
        share = f"{held / MIB:.2f} of {whole / MIB:.2f} MiB of weights ({held / whole:.0%})"
        say(f"  rank {rank} holds {share}, peak memory {peak / MIB:.0f} MiB")


def run(arguments, folder):
    is_small = arguments.model is None
    config = weights.read_config(folder)
    tokenizer = text.WordTokenizer() if is_small else text.HubTokenizer(folder)
    learning_rate = arguments.learning_rate or (1e-2 if is_small else 5e-5)
    mesh = make_mesh(arguments.data_ranks)
    model = build(config, mesh)
    optimizer = make_optimizer(model, learning_rate)
    state = {"model": model, "optimizer": optimizer, "step": 0}
    dense = None

    if arguments.resume:
        dtx.checkpoint.load(state, arguments.resume)
        origin = f"Resumed after step {state['step']}"
    elif arguments.from_scratch:
        paddle.seed(0)
        dtx.materialize(model)
        origin = "Initialised"
    else:
        weights.load(model, folder, config)
        dense = DenseGPT2(config, weights.small_weights()) if is_small else None
        origin = "Loaded"
    say(f"{origin} on a {mesh.shape[0]} x {mesh.shape[1]} (data x tensor) mesh")
    show_memory(model)
    show_prompt(model, dense, tokenizer)
    if state["step"] >= arguments.steps:
        return

    say("Fine-tuning")
    batch_rows = np.lcm(4, arguments.data_ranks)
    program = None
    if arguments.static:
        # It goes on with the optimizer's state, and checkpoints give it the keys of the model.
        program = state["model"] = to_static(model, optimizer, text.batch(tokenizer, 0, rows=batch_rows))
    elif not arguments.resume:
        dtx.materialize(optimizer)  # Or its first step would build whole moments on every rank.
    dense_optimizer = dense and make_optimizer(dense, learning_rate)
    for step in range(state["step"] + 1, arguments.steps + 1):
        rows = text.batch(tokenizer, step, rows=batch_rows)
        loss = program(*model.ids_and_labels(rows)) if program else train_step(model, optimizer, rows)
        say(f"  step {step}  loss {describe_loss(loss, dense and train_step(dense, dense_optimizer, rows))}")
        state["step"] = step
        if arguments.save and step == (arguments.save_after or arguments.steps):
            dtx.checkpoint.save(state, arguments.save)
            say("  saved the model and the optimizer")
    if program:
        share_weights(program, model)
    say("Afterwards")
    show_memory(model)
    show_prompt(model, dense, tokenizer)


def main():
    arguments = parse_arguments()
    dist.init_parallel_env()
    if arguments.model:
        run(arguments, weights.find_folder(arguments.model))
        return
    with tempfile.TemporaryDirectory() as folder:  # Each rank writes the same small file for itself.
        weights.write_small_model(folder)
        run(arguments, folder)


if __name__ == "__main__":
    main()
