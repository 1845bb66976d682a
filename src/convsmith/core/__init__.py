"""Plain values: problems, layouts, errors and what the hardware is."""
