"""GPU algorithms, shared by OpenCL and CUDA wherever the hardware allows."""

from convsmith.schedules.algorithm import Algorithm

from .auto import Auto
from .depthwise import Depthwise, LocalDepthwise, NarrowGroups
from .depthwise_gradient import (
    AtomicDepthwiseGradient,
    AtomicNarrowGradient,
    DepthwiseGradient,
    NarrowGradient,
)
from .gemm import Gemm, Pointwise, TensorCoreGemm
from .gemm_gradient import AtomicGemmGradient, AtomicTensorCoreGradient, GemmGradient, TensorCoreGradient
from .general import General, GeneralGradient

# In order of preference. Each direction's last one accepts every problem and needs no workspace.
ALGORITHMS: tuple[Algorithm, ...] = (
    Auto(),  # never preferred
    Depthwise(),
    LocalDepthwise(),
    NarrowGroups(),
    TensorCoreGemm(),
    Pointwise(),
    Gemm(),
    General(),
    AtomicDepthwiseGradient(),
    DepthwiseGradient(),
    AtomicNarrowGradient(),
    NarrowGradient(),
    AtomicTensorCoreGradient(),
    TensorCoreGradient(),
    AtomicGemmGradient(),
    GemmGradient(),
    GeneralGradient(),
)
