"""What is computed: TE definitions, and a NumPy reference that shares no code with them."""
