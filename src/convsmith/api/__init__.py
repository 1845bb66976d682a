"""What users call. `convsmith` itself gives the names."""
