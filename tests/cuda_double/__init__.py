"""CUDA without a GPU: g++ and an emulator stand in for nvcc, and a small library for the driver."""

import ctypes
import hashlib
import platform
import re
import subprocess
import types
from pathlib import Path

import numpy as np

from convsmith.runtime.gpu import cuda
from convsmith.targets.gpu import nvcc

HERE = Path(__file__).parent
# A misaligned vector is a fault on a GPU, so it traps here too.
FLAGS = [
    "-O1",
    "-w",
    "-fno-strict-aliasing",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
]


class Double:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run(
            ["cc", "-shared", "-fPIC", HERE / "driver.c", "-o", folder / "libcuda.so.1"], check=True
        )
        self.driver = ctypes.CDLL(str(folder / "libcuda.so.1"), ctypes.RTLD_LOCAL)

    def install(self, monkeypatch):
        monkeypatch.setattr(nvcc, "fat_binary", self.build)
        monkeypatch.setattr(cuda, "_driver", lambda: self.driver)
        self.forget_the_device()
        self["backwards"], self["capability"] = 0, 90

    def forget_the_device(self):
        for remembered in (cuda.capability, cuda.limits, cuda._primary_context):
            remembered.cache_clear()

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.driver, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.driver, name).value = value

    def last_launch(self):
        def read(kind, name):
            return kind.in_dll(self.driver, name)

        return types.SimpleNamespace(
            stream=read(ctypes.c_void_p, "last_stream").value,
            sizes=tuple(read(ctypes.c_uint * 6, "last_sizes")),
            arguments=list(read(ctypes.c_void_p * 5, "last_arguments")),
        )

    def build(self, source, sm):
        source = re.sub(r"#include <.*>", "", source)
        source = re.sub(r'asm\("dp4a.u32.s32 %0, %1, %2, %0;".*', "sum = dp4a_u32_s32(a, b, sum);", source)
        for name, parameters in re.findall(r"^(convsmith_\w+)\((.*)\)", source, re.MULTILINE):
            source += f'extern "C" const int {name}_arguments = {parameters.count(",") + 1};\n'
        library = self.folder / f"{hashlib.sha256(source.encode()).hexdigest()}.so"
        halves = ["-mf16c"] * (platform.machine() == "x86_64")
        command = ["g++", *FLAGS, *halves, "-include", HERE / "emulator.h", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run([*command, "-o", library], input=source.encode(), check=True)
        return bytes(library) + b"\0"


def aligned(array):
    raw = np.empty(array.nbytes + 16, "uint8")
    copy = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 16)
    copy[...] = array
    return copy


def fake_cupy(stream):
    """As much of CuPy as we use, on host memory."""

    class Device:
        id = 0

        def __enter__(self):
            pass

        def __exit__(self, *_):
            pass

    class ndarray:
        device, __dlpack__ = Device(), None

        def __init__(self, host):
            self.host, self.shape, self.dtype, self.strides = host, host.shape, host.dtype, host.strides
            self.data = types.SimpleNamespace(ptr=host.ctypes.data)

        def __setitem__(self, key, other):
            self.host[key] = other.host

        def transpose(self, *axes):
            return ndarray(self.host.transpose(*axes))

    return types.SimpleNamespace(
        ndarray=ndarray,
        empty=lambda shape, dtype: ndarray(aligned(np.empty(shape, dtype))),
        cuda=types.SimpleNamespace(get_current_stream=lambda: types.SimpleNamespace(ptr=stream)),
    )
