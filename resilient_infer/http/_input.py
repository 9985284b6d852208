"""An input of an inference."""

from __future__ import annotations

from typing import Any

import tritonclient.http as stock

from .._codec.tensors import raw_like_stock
from .._stock_like import StandsForItsBase


class InferInput(stock.InferInput, metaclass=StandsForItsBase):
    """`tritonclient.http.InferInput`, but quicker to fill. Either class works with either client."""

    def set_data_from_numpy(self, input_tensor: Any, binary_data: bool = True) -> InferInput:
        """Copy the array's contents. Its dtype and shape must be those of this input."""
        is_plain = binary_data and "shared_memory_region" not in self._parameters
        raw = raw_like_stock(input_tensor, self._datatype, self._shape) if is_plain else None
        if raw is None:
            stock.InferInput.set_data_from_numpy(self, input_tensor, binary_data)
        else:
            self._data, self._raw_data = None, raw
            self._parameters["binary_data_size"] = len(raw)
        return self
