"""PyTorch in eager mode, in the problem's layout."""

import torch

from convsmith.core.errors import UnsupportedError
from convsmith.core.problem import Problem
from convsmith.tuning.timing import Run


def ways(problem: Problem, threads: int) -> list[Run]:
    if problem.dtype != "float32":
        raise UnsupportedError("PyTorch has no plain integer convolution")
    torch.set_num_threads(threads)

    def random(batch: int, channels: int, sizes: list[int]) -> torch.Tensor:
        last = torch.randn(batch, *sizes, channels).movedim(-1, 1)
        return last.contiguous() if problem.layout == "channels_first" else last

    # PyTorch pads both ends alike; what is left over is added to the input ahead of time.
    even = [max(min(pair), 0) for pair in problem.padding]
    sizes = [a.size + sum(a.padding) - 2 * pad for a, pad in zip(problem._axes, even, strict=True)]
    outputs, inputs, *kernel = problem.w_shape
    x, w = random(problem.batch, inputs * problem.groups, sizes), random(outputs, inputs, kernel)
    settings = (problem.stride, even, problem.dilation, False, [0] * len(sizes), problem.groups)
    if problem.direction == "forward":
        return [lambda: torch.ops.aten.convolution(x, w, None, *settings)]
    dy = random(problem.batch, outputs, [axis.out for axis in problem._axes])
    wanted = [problem.direction == "backward_data", problem.direction == "backward_weight", False]
    return [lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *settings, wanted)]
