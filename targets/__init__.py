"""Scheduled TIR to code. `nest` reads it into plain values, which `cpu` and `gpu` lower."""
