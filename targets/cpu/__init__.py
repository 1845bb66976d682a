"""Scheduled TIR to CPU object code.

TVM's own vectorizer turns any access under a condition into scalar code, and its simplifier needs
seconds for an unrolled register tile. So after TVM has placed and compacted the buffers, `nest` reads
the loops, `expand` unrolls and vectorizes them while folding every condition that it can decide, and
`codegen` hands the result to TVM's LLVM back end.
"""
