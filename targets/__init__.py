"""Each target's intrinsics, and lowering of scheduled TIR to object code."""
