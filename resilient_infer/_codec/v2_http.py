"""Where the tensors are in an HTTP body of the V2 protocol: as lists in its JSON, or as bytes that follow the JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .decoder import Decoder
from .errors import Malformed, NoData
from .tensors import Array, Description

_INCOMPLETE = "an output lacks its name, datatype, shape or data"


def describe_input(tensor: Description, parameters: Mapping[str, Any], data: list[Any] | int) -> dict[str, Any]:
    """An item of a request's "inputs". `data` is its values, or the size of the raw contents that follow the JSON."""
    described = dict(zip(("name", "datatype", "shape"), tensor, strict=True))
    if isinstance(data, int):
        return {**described, "parameters": {**parameters, "binary_data_size": data}}
    return {**described, **({"parameters": parameters} if parameters else {}), "data": data}


def parse_length(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else None


def split_body(body: bytes | memoryview, json_length: object) -> tuple[bytes, memoryview]:
    """The JSON, and the bytes that follow it. `json_length` is the value of the header that says where, or None."""
    length = len(body)
    if json_length is not None:
        stated = parse_length(text := str(json_length))
        if stated is None or stated > length:
            raise Malformed(f"it has {length} bytes, and says that {text:.20} of them are JSON")
        length = stated
    return bytes(body[:length]), memoryview(body)[length:]


def binary_offsets(outputs: object, binary: memoryview) -> dict[str, int]:
    """Where in `binary` each binary output starts, once it is checked that each output has a name.

    The sizes must add up, because a byte too many or too few anywhere would shift every value after it.
    """
    if not isinstance(outputs, list):
        raise Malformed("it has no list of outputs")
    offsets: dict[str, int] = {}
    offset = 0
    for output in outputs:
        if not (isinstance(output, dict) and isinstance(name := output.get("name"), str)):
            raise Malformed(_INCOMPLETE)
        if (size := _binary_size(output, binary)) is not None:
            if size > len(binary) - offset:
                raise Malformed(f"{_INCOMPLETE}: {name!r} takes {size} bytes, and {len(binary) - offset} are left")
            offsets.setdefault(name, offset)
            offset += size
    if offset < len(binary):
        raise Malformed(f"it has {len(binary) - offset} bytes that belong to no output")
    return offsets


def read_output(output: dict[str, Any], binary: memoryview, offsets: Mapping[str, int], decoder: Decoder) -> Array:
    """`output` is one of those from which `binary_offsets` made `offsets`."""
    name, datatype, shape = output["name"], output.get("datatype"), output.get("shape")
    if not (isinstance(datatype, str) and isinstance(shape, list)):
        raise Malformed(f"{_INCOMPLETE}: {name!r} needs a string for its datatype and a list for its shape")
    if size := _binary_size(output, binary):
        start = offsets[name]
        return decoder.from_raw(name, datatype, shape, binary[start : start + size])
    data = output.get("data") if size is None else []
    if data is None:
        raise NoData(f"{_INCOMPLETE}: {name!r} has no data; is that in shared memory?")
    return decoder.from_values(name, datatype, shape, data if isinstance(data, list) else [data])


def _binary_size(output: dict[str, Any], binary: memoryview) -> int | None:
    """None if the output is not binary."""
    parameters = output.get("parameters")
    size = parameters.get("binary_data_size") if isinstance(parameters, dict) else None
    # A model that copies an input's parameters to an output leaves a size in a reply that is all JSON.
    if size is None or (not binary and output.get("data") is not None):
        return None
    if type(size) is not int or size < 0:
        raise Malformed(f"output {output['name']!r} has an impossible binary_data_size")
    return size
