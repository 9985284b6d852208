"""Describes the public names of the package, one to a line. To record a release:

    python -m tests.released.surface >tests/released/VERSION.txt

What a drop-in only inherits from tritonclient differs between its versions, and is left to `clients/test_surface.py`.
"""

import contextlib
import dataclasses
import dis
import enum
import importlib
import inspect
import io
import re

import resilient_infer
from resilient_infer import cli

MODULES = ["", ".events", ".testing", ".client", ".errors", ".policy", ".grpc", ".grpc.aio", ".http", ".http.aio"]
MODULES += [".grpc.auth", ".grpc.aio.auth", ".http.auth", ".http.aio.auth", ".utils", ".utils.shared_memory"]
REPEATED = ("client", "errors", "policy")  # their classes are described where the package exports them
PROTOCOLS = {f"__{name}__" for name in ("enter", "exit", "aenter", "aexit", "iter", "aiter", "len", "getitem", "call")}


class Source(str):
    """A default value, which a signature prints without quotes."""

    __repr__ = str.__str__


def is_ours(value):
    return getattr(value, "__module__", "").startswith("resilient_infer")


def written_default(parameter):
    """`...` stands for one that cannot be written down, or that follows the installed tritonclient."""
    default = parameter.default
    if isinstance(default, enum.Enum):
        return Source(f"{type(default).__name__}.{default.name}")
    if default is not parameter.empty and (repr(default).startswith("<") or parameter.name == "max_response_size"):
        return Source("...")
    return default


def describe_function(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty, default=written_default(each)) for each in parameters]
    return f"{'async ' if inspect.iscoroutinefunction(function) else ''}def{inspect.Signature(bare)}"


def attributes(cls):
    """Those of instances, which the class itself does not show."""
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls))
    for base in filter(is_ours, cls.__mro__):
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            yield from (step.argval for step in dis.get_instructions(constructor) if step.opname == "STORE_ATTR")


def describe_class(cls, inherited):
    for base in cls.__mro__[1:-1]:
        if is_ours(base) and base.__name__ in (*resilient_infer.__all__, *resilient_infer.events.__all__):
            yield f" < {base.__name__}", "base"
        elif base.__module__.partition(".")[0] in ("builtins", "tritonclient"):
            yield f" < {base.__module__.partition('.')[0]}.{base.__name__}", "base"
    if issubclass(cls, enum.Enum):
        yield from ((f".{name}", f"member {member.value!r}") for name, member in cls.__members__.items())
        return
    yield ".__init__", "def(self)" if cls.__init__ is object.__init__ else describe_function(cls.__init__)
    owners = [base for base in cls.__mro__ if inherited or is_ours(base)]
    for name in sorted({*attributes(cls), *(name for base in owners for name in vars(base))}):
        if name in PROTOCOLS:
            yield f".{name}", "protocol"
        elif not name.startswith("_"):
            member = getattr(cls, name, None)
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            yield f".{name}", describe_function(member) if is_method else "attribute"


def public_names(module):
    own = [name for name, value in vars(module).items() if inspect.isclass(value) and is_ours(value)]
    return sorted(name for name in getattr(module, "__all__", own) if not name.startswith("_"))


def describe_modules(inherited):
    for module in (importlib.import_module(f"resilient_infer{name}") for name in MODULES):
        yield module.__name__, "module"
        for name in public_names(module):
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, describe_function(value) if inspect.isfunction(value) and is_ours(value) else "name"
            if inspect.isclass(value) and is_ours(value) and module.__name__.partition(".")[2] not in REPEATED:
                yield from ((path + part, what) for part, what in describe_class(value, inherited))


def usage(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        cli.main([*command, "--help"])
    return " ".join(printed.getvalue().partition("\n\n")[0].split())


def describe_commands():
    names = re.search(r"{(.*)}", usage())[1].split(",")
    for command in [[], *([name] for name in names)]:
        path = " ".join(["resilient-infer", *command])
        yield path, "command"
        for flag, value in re.findall(r"(?<![\w-])(--?[a-z][\w-]*)( [\w'{])?", usage(*command)):
            yield f"{path} {flag}", "option with a value" if value else "flag"


def describe(inherited=False):
    """With `inherited`, also what our classes have from other packages' classes."""
    return dict([*describe_modules(inherited), *describe_commands()])


if __name__ == "__main__":
    for path, what in describe().items():
        print(f"{path}: {what}")
