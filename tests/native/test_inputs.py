"""Values that NumPy would change on their way into an array are refused, and those that it keeps are sent."""

import collections
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

from resilient_infer.testing import Fleet

from ..support.native_clients import assert_same
from ..support.samples import answer_of

MASKED = np.ma.masked_equal(np.float32([1, -999]), -999)
ODD = 2**53 + 1  # the first integer that a float64 lacks
ENDLESS = []
ENDLESS.append(ENDLESS)


@pytest.fixture(scope="module")
def fleet():
    with Fleet(1) as made:
        yield made


@pytest.fixture(params=["v2-grpc", "v2-http", "stream"])
def echo(request, native, fleet):
    client = native(fleet.http_url, "v2-http") if request.param == "v2-http" else native(fleet.url)
    return partial(answer_of, client, "echo", streamed=request.param == "stream")


REFUSED = [
    (MASKED, ValueError, "masked values"),
    (np.ma.masked, ValueError, "masked values"),
    ([[MASKED.data], (MASKED,)], ValueError, "masked values"),
    (collections.deque([MASKED]), ValueError, "masked values"),
    ([1, np.ma.masked], ValueError, "masked values"),
    (np.ma.array(["a", "secret"], mask=[0, 1]), ValueError, "masked values"),
    (pd.array([1, None], "Int64"), ValueError, "missing values"),
    (pd.Series([True, None], dtype="boolean"), ValueError, "missing values"),
    (pd.Series(["a", None]), ValueError, "missing values"),
    (pd.Series([1, None], dtype="category"), ValueError, "missing values"),
    (pd.Index([1, None], "Int64"), ValueError, "missing values"),
    ([pd.Series([1, None], dtype="Int8")], ValueError, "missing values"),
    (pd.DataFrame({"a": pd.array([1, None], "Int8")}), ValueError, "missing values"),
    ([1, pd.NA], TypeError, "must hold numbers"),
    ([ODD, 0.5], ValueError, "rounds one of its integers"),
    ([[2**64 - 1], [-1]], ValueError, "rounds one of its integers"),
    ([np.int64([ODD]), np.uint64([1])], ValueError, "rounds one of its integers"),
    ([np.int64(-ODD), np.nan], ValueError, "rounds one of its integers"),
    (pd.DataFrame({"a": [ODD], "b": [0.5]}), ValueError, "rounds one of its integers"),
    ([2**64], TypeError, "of 64 bits at most"),
    (["\ud800"], ValueError, "surrogate"),
    (pd.Series(pd.to_datetime(["2024-05-17"])), TypeError, "dtype datetime64"),
    (ENDLESS, ValueError, "not an array"),
]


def test_values_that_would_change_are_refused(echo, fleet):
    before = fleet[0].executions
    for value, error, words in REFUSED:
        with pytest.raises(error, match=f"input 'X' .*{words}"):
            echo({"X": value})
    assert fleet[0].executions == before


def test_values_that_stay_the_same_are_sent(echo):
    for value, expected in [
        (np.ma.array([1, 2], np.int8), np.int8([1, 2])),
        ([MASKED[:1]], np.float32([[1]])),
        ([2**53, 0.5, 1e300, np.inf], np.float64([2**53, 0.5, 1e300, np.inf])),
        ([ODD, 1], np.int64([ODD, 1])),
        (pd.Series([ODD], dtype="Int64"), np.int64([ODD])),
        (pd.Series([True], dtype="boolean"), np.array([True])),
        (pd.Series([1, None], dtype="Float32"), np.float32([1, np.nan])),
        (pd.Series([1, None], dtype="Sparse[float]"), np.float64([1, np.nan])),
        (pd.Series(["é"], dtype="string"), np.array(["é".encode()], object)),
        (pd.Series([3, 3], dtype="category"), np.int64([3, 3])),
        (pd.Series([0.5, None], dtype="category"), np.float64([0.5, np.nan])),
        (pd.DataFrame({"a": [1], "b": [0.5]}), np.float64([[1, 0.5]])),
    ]:
        assert_same(echo({"X": value})["X"], expected)


def test_bad_columns_and_parameters_are_refused(echo):
    one = {"X": [1]}
    for inputs, parameters, error, words in [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), None, ValueError, "more than one column named 'a'"),
        (pd.DataFrame([[1, 2]]), None, TypeError, "name of an input must be a string, not 0"),
        (one, [1], TypeError, "input_parameters must map inputs"),
        (one, {"X": "str"}, TypeError, r"input_parameters\['X'\] must map names"),
        (one, {"Y": {"a": 1}}, ValueError, "names 'Y', which is not among the inputs"),
        (one, {"X": {"a": object()}}, TypeError, "object"),
        (one, {"X": {"binary_data_size": 1}}, ValueError, "sets the parameter 'binary_data_size' itself"),
        (one, {"X": {"shared_memory_region": "a"}}, ValueError, "'shared_memory_region'"),
    ]:
        with pytest.raises(error, match=words):
            echo(inputs, input_parameters=parameters)


def test_payloads_have_no_inputs_to_give_parameters_to(native, fleet):
    with pytest.raises(NotImplementedError, match="input_parameters="):
        native(fleet.http_url, "v2-http").stream("echo", {"X": 1}, input_parameters={"X": {"a": 1}})


@pytest.mark.parametrize("dtype", ["datetime64[ns]", "timedelta64[ns]"])
def test_times_are_not_sent_as_bare_numbers(native, fleet, dtype):
    with pytest.raises(TypeError, match=r"64\[ns\] cannot be sent as JSON"):
        native(fleet.http_url, "v2-http").predict("echo", {"X": np.array([1], dtype)})


def test_pandas_is_not_imported(fleet):
    code = f"""
import sys
from resilient_infer import Client
print(Client({fleet.url!r}).infer("echo", {{"X": [0.5]}})["X"], "pandas" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[0.5] False\n"
