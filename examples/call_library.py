"""Call each float32 forward kernel of an export. Usage: call_library.py FOLDER"""

import sys
import timeit

import numpy as np

import convsmith as cs

rng = np.random.default_rng(0)
for problem, kernel in cs.load(sys.argv[1]).items():
    x = rng.standard_normal(problem.x_shape, np.float32)
    w = rng.standard_normal(problem.w_shape, np.float32)
    run = kernel.bind(w)  # packs the weights once
    y = run(x)
    seconds = min(timeit.repeat("run(x, out=y)", number=20, repeat=20, globals=globals())) / 20
    print(f"{problem.name or problem}: {x.shape} -> {y.shape} in {seconds * 1e6:.0f} us")
print(f"TVM was {'' if 'tvm' in sys.modules else 'not '}imported.")
