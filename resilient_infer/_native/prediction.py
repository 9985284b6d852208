"""The result of `predict`."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from .results import Details, Result, details_in


@dataclass(frozen=True)
class Prediction(Result):
    """What a model returned, or one item of what it streamed. Two are equal if their content is."""

    content: bytes
    _is_v2 = False

    def __repr__(self) -> str:
        return f"<Prediction of {len(self.content)} bytes>"  # the content may be private, and reprs end up in logs

    def json(self) -> Any:
        """The content, parsed. Raises `ValueError` if it is not JSON."""
        return json.loads(self.content)

    def _read_details(self) -> Details:
        with contextlib.suppress(ValueError):
            if self._is_v2 and isinstance(document := self.json(), dict):
                return details_in(document)
        return self._details

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"content": state[0]})  # 0.1.0 pickled a list


def generated(content: bytes) -> Prediction:
    """An answer on Triton's `generate` routes, which has the details of a V2 response among its fields."""
    prediction = Prediction(content)
    vars(prediction)["_is_v2"] = True
    return prediction
