import pytest
from drawn import seeds
from symbolic_graphs import SymbolicDrawing


@pytest.mark.parametrize("seed", seeds(6, 20))
def test_a_drawn_graph_is_right_at_every_size_and_batch(seed):
    assert set(SymbolicDrawing(seed).outcomes()) <= {"own", "onnxruntime"}
