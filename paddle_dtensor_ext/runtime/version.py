"""Which Paddle is installed, and what it can do."""

import re

import paddle

from ..layout import SplitRule

NAME: str = paddle.version.full_version
COMMIT: str = paddle.version.commit
CUDA: str = paddle.version.cuda() if paddle.is_compiled_with_cuda() else ""

_numbers = tuple(int(number) for number in re.findall(r"\d+", NAME)[:3])
# A build from Paddle's development branch calls itself 0.0.0, and is newer than any release.
NUMBERS = _numbers if len(_numbers) == 3 and any(_numbers) else (99, 0, 0)
# As the C++ sources see it, in DTX_PADDLE_VERSION.
CODE = NUMBERS[0] * 10000 + NUMBERS[1] * 100 + NUMBERS[2]

# The releases that the test suite runs on.
TESTED = ("2.6.2", "3.0.0", "3.2.2", "3.3.1")

SPLIT_RULE = SplitRule.CEIL if NUMBERS >= (3, 0, 0) else SplitRule.BALANCED
HAS_NESTED_SHARDS = NUMBERS >= (3, 2, 0)
HAS_SPLIT_FACTOR = NUMBERS >= (3, 2, 0)
HAS_SHARDED_NORM = NUMBERS >= (3, 0, 0)
HAS_DISTRIBUTED_PIR = NUMBERS >= (3, 0, 0)
# Whether its operators can be relied on to take tensors with a dim of size 0.
HAS_EMPTY_OPERANDS = NUMBERS >= (3, 2, 0)


def gpu_architectures() -> tuple[int, ...]:
    """The compute capabilities that the wheel has code for, as 86 for 8.6; none if that is not known."""
    if hasattr(paddle.version, "cuda_archs"):
        return tuple(map(int, re.findall(r"\d+", str(paddle.version.cuda_archs()))))
    # Read from the library of PyPI's 2.6.2, which does not tell, and has no PTX for later cards.
    return (61, 70, 75, 80, 86) if (NAME, CUDA) == ("2.6.2", "11.8") else ()


def describe() -> str:
    return f"Paddle {NAME} ({f'CUDA {CUDA}' if CUDA else 'CPU'}, commit {COMMIT[:10]})"
