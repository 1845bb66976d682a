"""OpenVINO on a whole model, set for latency and for float32."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import openvino

from convsmith.tuning.timing import Run


def network(path: Path, inputs: Mapping[str, np.ndarray], threads: int) -> Run:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(each.shape) for name, each in inputs.items()})
    hints = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", hints).create_infer_request()
    return lambda: request.infer(dict(inputs), share_inputs=True, share_outputs=True)
