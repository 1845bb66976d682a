"""From a request to a kernel: choose an algorithm and a config, build them, and cache the result.

Only `backends`, `choice` and `lowering` import TVM, and they are imported only when the cache misses.
"""
