"""An input of an inference."""

from __future__ import annotations

from typing import Any

import tritonclient.grpc as stock

from .._codec.tensors import raw_like_stock
from .._stock_like import StandsForItsBase


class InferInput(stock.InferInput, metaclass=StandsForItsBase):
    """`tritonclient.grpc.InferInput`, but quicker to fill. Either class works with either client."""

    def set_data_from_numpy(self, input_tensor: Any) -> InferInput:
        """Copy the array's contents. Its dtype and shape must be those of this input."""
        tensor = self._input
        raw = None if tensor.parameters else raw_like_stock(input_tensor, tensor.datatype, tensor.shape[:])
        if raw is None:
            stock.InferInput.set_data_from_numpy(self, input_tensor)
        else:
            self._raw_content = raw
        return self
