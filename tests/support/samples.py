"""Arrays of every datatype and of awkward shapes, and ways to see what a model makes of them."""

import numpy as np

from ..servers.models.witness import describe
from .native_clients import NUMERIC, extremes

NOT_UTF8 = np.array([[b"\xff\0", b""], [bytes(range(256)), b"a"]], object)
TEXT = np.array([["Oslo", ""], ["ü\0", "\U0001f600\n"]], object)


def numbers():
    """Pairs of a datatype and an array, whose values are finite."""
    for datatype in NUMERIC:
        array = extremes(datatype)
        yield from ((datatype, each) for each in (array, array[0], array[:0], array[:, :0], np.array(array[0, 1])))


def floats(*values):
    return [(datatype, np.array([[-0.0, *values]], NUMERIC[datatype])) for datatype in ("FP16", "FP32", "FP64")]


def strings():
    return [TEXT, TEXT[0], TEXT[:0], np.array("one", object)]


def as_bytes(array):
    return np.array([each.encode() for each in array.ravel()], object).reshape(array.shape)


def answer_of(client, model, inputs, *, streamed, **options):
    if not streamed:
        return client.infer(model, inputs, timeout=60, **options)
    (item,) = client.stream(model, inputs, timeout=60, **options)
    return item


def assert_received(answer, expected):
    assert answer["RECEIVED"].item().decode() == describe(expected)
