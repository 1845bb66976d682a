import dataclasses
import pickle
from random import Random

import pytest
from test_algorithms import draw_problem

import convsmith as cs

parse = cs.Problem.parse


def test_text_parses_back():
    rng, drawn = Random(0), 0
    while drawn < 500:
        direction, dtype = (
            rng.choice(["forward", "backward_data", "backward_weight"]),
            rng.choice(["float32", "int8"]),
        )
        try:
            problem = draw_problem(rng, direction, dtype)
        except cs.Error:
            continue
        drawn += 1
        assert parse(str(problem)) == problem
        assert hash(pickle.loads(pickle.dumps(problem))) == hash(problem)


@pytest.mark.parametrize(
    ("text", "x_shape", "y_shape", "padding"),
    [
        ("ic3oc8iw10kw3", (2, 10, 3), (2, 8, 8), ((0, 0),)),
        ("mb1_oc8_kh3_ic3_ih10_oh10", (1, 10, 10, 3), (1, 10, 10, 8), ((1, 1),) * 2),
        ("mb1ic3oc8id6kd3sd2pd1", (1, 6, 6, 6, 3), (1, 3, 3, 3, 8), ((1, 0),) * 3),
        ("mb1ic2iw16oc4ow16kw4pw1", (1, 16, 2), (1, 16, 4), ((1, 2),)),
        ("mb1ic2iw16oc4kw3dw2", (1, 16, 2), (1, 10, 4), ((0, 0),)),
        ("mb1ic2iw13oc4ow9kw3pw0", (1, 13, 2), (1, 9, 4), ((0, -2),)),
        ("mb1ic2iw13oc4ow8kw3", (1, 13, 2), (1, 8, 4), ((-1, -2),)),
        ("--mb=5 --layout=NCHW8c ic12oc20ih4kh1", (5, 2, 4, 4, 8), (5, 3, 4, 4, 8), ((0, 0),) * 2),
    ],
)
def test_benchdnn_defaults_and_deductions(text, x_shape, y_shape, padding):
    problem = parse(text)
    assert (problem.x_shape, problem.y_shape, problem.padding) == (x_shape, y_shape, padding)


def test_equal_work_makes_equal_problems():
    plain = parse("--dir=FWD_I mb1ic4ih8oc4kh3sh2ph1")
    assert plain == parse('--dir=FWD_B mb1ic4ih8oc4oh4kh3sh2ph1n"a name"')
    assert plain == cs.Problem(
        (1, 8, 8, 4), (4, 4, 3, 3), stride=2, padding=[(1, 0)] * 2, layout="channels_last"
    )
    for flag in (
        "--flip",
        "--residual",
        "--activation=relu",
        "--layout=channels_first",
        "--dir=BWD_D",
        "--dt=u8s8s32",
    ):
        assert plain != parse(f"{flag} mb1ic4ih8oc4kh3sh2ph1")


def test_benchdnn_order_of_types_for_a_data_gradient():
    assert parse("--dir=BWD_D --dt=s32:s8:u8 ic4ih8oc4kh3") == parse(
        "--dir=BWD_D --dt=u8:s8:s32 ic4ih8oc4kh3"
    )


def test_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse("ic4ih8oc4kh3").groups = 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "0 descriptors"),
        ("ic4ih8oc4kh3 ic4ih8oc4kh1", "2 descriptors"),
        ("ic4ih8kh3", "lacks oc"),
        ("ic4ih8oc4", "lacks kh"),
        ("ic4ih8oc4kh3zz1", "zz1"),
        ("g3ic4ih8oc6kh3", "multiple of g3"),
        ("ic4ih8oc4kh3sh0", "sh is 0"),
        ("ic4ih2oc4kh5", "kernel spans 5"),
        ("ic4id4ih8oc4kd1kh3", "axes dh"),
        ("--dt=f8_e5m2 ic4ih8oc4kh3", "f8_e5m2"),
        ("--dir=UP ic4ih8oc4kh3", "UP"),
        ("--fast ic4ih8oc4kh3", "--fast"),
    ],
)
def test_bad_descriptor(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        parse(text)
    assert isinstance(caught.value, cs.Error)
