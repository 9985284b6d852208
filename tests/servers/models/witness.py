"""Puts what a model received into words, with the type of every value, so that a test can compare it with its own."""


def describe(value):
    return ascii(_plain(value))


def _plain(value):
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if hasattr(value, "columns"):
        return "frame", {name: column.tolist() for name, column in value.items()}
    if hasattr(value, "dtype"):
        return value.dtype.name, value.shape, value.tolist()
    return value
