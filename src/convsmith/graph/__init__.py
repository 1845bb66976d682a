"""A model as a graph of typed operations.

Each file holds a kind of operation and the functions that add it.
"""
