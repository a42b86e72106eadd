"""Loads a Llama as shards, answers a prompt, and fine-tunes it for a few steps.

python -m paddle.distributed.launch --nproc_per_node 2 examples/llama/run.py [MODEL]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_dtensor_ext as dtx
from llama import weights
from llama.model import Llama, generate, loss_of
from llama.plan import BATCH, make_mesh, plan_for

QUESTION = "What is the capital of France?"
PROMPT = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"
TEXT = (
    "A mesh is a grid of ranks. Each rank holds one shard of every large tensor, and no more. "
    "An operator works on the shards where it can, and moves as little as it must where it cannot."
)


def tokenizer_in(folder):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def batch(ids, step, rows=2, length=16):
    """Windows of the text that depend on the step alone, so that a resumed run sees what an unbroken one does."""
    starts = np.random.default_rng(step).integers(0, len(ids), rows)
    windows = np.array(ids, "int64").take(starts[:, None] + np.arange(length + 1), mode="wrap")
    return windows[:, :-1], windows[:, 1:]


def say(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", nargs="?", help="a hub name or a folder (default: a small random model)")
    add("--data-ranks", type=int, default=1, help="size of the mesh's data axis (default: 1)")
    add("--steps", type=int, default=4, help="the step to stop after (default: 4)")
    add("--save", metavar="FOLDER", help="save the model and the optimizer there; it may be a URL")
    add("--save-after", type=int, metavar="STEP", help="when to save (default: after the last step)")
    add("--resume", metavar="FOLDER", help="go on from a save, on any mesh")
    add("--export", metavar="FOLDER", help="write the result there, for transformers")
    add("--trace", action="store_true", help="show what moves in the last step")
    arguments = parser.parse_args()
    if arguments.data_ranks < 1 or dist.get_world_size() % arguments.data_ranks:
        parser.error(f"--data-ranks must divide the number of ranks, {dist.get_world_size()}")
    if arguments.save_after is not None and not (
        arguments.save and 0 < arguments.save_after <= arguments.steps
    ):
        parser.error("--save-after needs --save, and a step from 1 to --steps")
    if arguments.export and not arguments.model:
        parser.error("--export needs a model, whose config and tokenizer go along")
    return arguments


def main():
    arguments = parse_arguments()
    dist.init_parallel_env()
    paddle.seed(0)
    folder = arguments.model and weights.find_folder(arguments.model)
    config = weights.read_config(folder) if folder else weights.SMALL_CONFIG
    mesh = make_mesh(arguments.data_ranks)
    with paddle.LazyGuard():
        model = Llama(config)
    dtx.shard_parameters(model, mesh, plan_for(model))
    clip = paddle.nn.ClipGradByGlobalNorm(1.0)
    optimizer = paddle.optimizer.AdamW(
        5e-5 if folder else 1e-2, parameters=model.parameters(), grad_clip=clip
    )
    state = {"model": model, "optimizer": optimizer, "step": 0}

    if arguments.resume:
        dtx.checkpoint.load(state, arguments.resume)
    elif folder:
        weights.load(model, folder)
    else:
        dtx.materialize(model)
    whole = sum(np.prod(p.shape) for p in model.parameters())
    held = sum(dtx.get_tensor(p).numel() for p in model.parameters())
    say(
        f"On a {mesh.shape[0]} x {mesh.shape[1]} (data x tensor) mesh, rank 0 holds {held / whole:.0%} of the weights"
    )

    ids = list(TEXT.encode("ascii"))
    if folder:
        tokenizer = tokenizer_in(folder)
        ids = tokenizer.encode(TEXT).ids
        answer = generate(model, tokenizer.encode(PROMPT).ids, 12, config["eos_token_id"])
        say(f"{QUESTION} {tokenizer.decode(answer)}")

    for step in range(state["step"] + 1, arguments.steps + 1):
        inputs, labels = (dtx.shard_tensor(rows, mesh, BATCH) for rows in batch(ids, step))
        with dtx.trace() as moved:
            loss = loss_of(model(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
        say(f"step {step}  loss {loss.item():.6f}")
        state["step"] = step
        if arguments.save and step == (arguments.save_after or arguments.steps):
            dtx.checkpoint.save(state, arguments.save)
            say("saved the model and the optimizer")
        if arguments.trace and step == arguments.steps:
            say(moved)
    if arguments.export:
        like = folder if Path(arguments.model).is_dir() else f"hf://{arguments.model}"
        dtx.checkpoint.export(model, arguments.export, mapping=weights.HUB, like=like)
        say(f"exported to {arguments.export}")


if __name__ == "__main__":
    main()
