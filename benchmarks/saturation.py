"""One small int8 convolution on which oneDNN's AVX2 kernel saturates. Needs oneDNN, as `bench` does."""

import os
import sys

import numpy as np

import convsmith as cs
from convsmith.bench.peer_onednn import prepare
from convsmith.bench.peers import environment_for

if "ONEDNN_MAX_CPU_ISA" not in os.environ:
    environment = {**os.environ, **environment_for("onednn"), "ONEDNN_MAX_CPU_ISA": "AVX2"}
    os.execve(sys.executable, [sys.executable, __file__], environment)

problem = cs.Problem.parse("--dt=u8:s8:s32 mb1ic16ih3oc16kh3")
run, (x, w, y) = prepare(problem, channels_last=True)
x[:], w[:] = 255, 127
run()
operands = np.full(problem.x_shape, 255, "uint8"), np.full(problem.w_shape, 127, "int8")
ours = cs.compile(problem, target="avx2", records=False)(*operands)
print(f"exact {144 * 255 * 127}, convsmith {ours.flat[0]}, oneDNN {y[0]}")
