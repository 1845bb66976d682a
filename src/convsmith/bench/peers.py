"""Which other libraries are installed."""

import ctypes.util
import importlib.util
import os
import sys
from pathlib import Path

HOW_TO_INSTALL = {
    "onednn": "install oneDNN 3 (conda-forge's onednn) and set DNNLROOT to its prefix",
    "torch": "pip install torch",
    "onnxruntime": "pip install onnx onnxruntime",
    "openvino": "pip install openvino",
}
KERNEL_PEERS, NETWORK_PEERS = ("onednn", "torch", "onnxruntime"), ("onnxruntime", "openvino")


def find_onednn() -> str | None:
    for prefix in filter(None, (os.environ.get("DNNLROOT"), sys.prefix, os.environ.get("CONDA_PREFIX"))):
        for library in Path(prefix).glob("lib*/libdnnl.so.3"):
            return str(library)
    system = ctypes.util.find_library("dnnl")
    return system if system == "libdnnl.so.3" else None


def environment_for(peer: str) -> dict[str, str]:
    """A oneDNN from another prefix may need that prefix's C++ runtime, and NumPy loads the system's."""
    library = Path(find_onednn() or "") if peer == "onednn" else Path()
    runtime = library.parent / "libstdc++.so.6"
    return {"LD_PRELOAD": str(runtime)} if library.is_absolute() and runtime.exists() else {}


def is_installed(peer: str) -> bool:
    if peer == "onednn":
        return find_onednn() is not None
    return all(map(importlib.util.find_spec, [peer, *["onnx"] * (peer == "onnxruntime")]))
