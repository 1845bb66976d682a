"""Tune one depthwise layer for a few seconds, then call it."""

import numpy as np

import convsmith as cs

rng = np.random.default_rng(0)
x, w = rng.standard_normal((1, 96, 28, 28), np.float32), rng.standard_normal((96, 1, 7, 7), np.float32)
problem = cs.Problem(x.shape, w.shape, padding=3, groups=96)

(tuned,) = cs.tune([problem], seconds=6, records="records.jsonl")
print(f"{tuned.algorithm}: {tuned.seconds * 1e6:.0f} us; the default took {tuned.default_seconds * 1e6:.0f}")

run = cs.compile(problem, records="records.jsonl").bind(w)  # packs the weights once
y = run(x)
assert np.isclose(y[0, 5, 3, 3], (x[0, 5, :7, :7] * w[5, 0]).sum(), atol=1e-3)
print("another batch needs no new build:", run(np.concatenate([x, x])).shape)
