# This is tritonclient's generated module, whose names a type checker cannot list.
from typing import Any

def __getattr__(name: str) -> Any: ...
