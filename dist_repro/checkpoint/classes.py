"""Tells what sort of thing a class's objects are, and finds classes and functions again by their names."""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from dist_repro import objects
from dist_repro.process import bytecode

CODE = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial, enum.Enum)
#: By name, the types whose subclasses we can fill without running any of their code.
BASES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (defaultdict, OrderedDict, dict, list, tuple, deque, set, frozenset, types.SimpleNamespace, object)
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

#: A library's object with one of these methods holds a resource.
_OF_RESOURCES = ("write", "flush", "close", "finish", "shutdown", "__exit__", "add_scalar", "log", "debug")
TENSORFLOW = frozenset({"keras", "tensorflow", "tf_keras"})
#: The objects of these packages belong to the launch, and so do those of the user's subclasses.
_OF_THE_LAUNCH = TENSORFLOW | {"_io", "logging", "multiprocessing", "threading"}
#: The exceptions among TensorFlow's classes: those whose own code must make their variables, and plain ones.
_WITH_VARIABLES = frozenset(
    {"BaseOptimizer", "Checkpoint", "Layer", "Metric", "Module", "OptimizerV2", "_BaseOptimizer"}
)
_PLAIN = frozenset({"Callback", "Constraint", "LearningRateSchedule", "Loss", "Regularizer"})
_REPORTING_CALLBACKS = frozenset({"ProgbarLogger", "TensorBoard"})
#: Libraries that only show or report things.
REPORTING = frozenset({"matplotlib", "mlflow", "tensorboard", "tensorboardX", "wandb"})
#: The parts of Python whose objects deal with the process and the world outside it.
_OF_THE_PROCESS = frozenset(
    """argparse asyncio atexit builtins cProfile concurrent contextlib contextvars csv ctypes email functools gettext
    http importlib inspect json os pathlib posix pstats re sched selectors signal socket socketserver ssl subprocess
    sys tempfile thread timeit traceback tracemalloc types typing unittest urllib warnings weakref weakrefset
    frozen_importlib frozen_importlib_external""".split()  # noqa: SIM905
)
#: Models, datasets and queues, whatever methods they have.
_TRAINED = ("queue.Queue", "torch.nn.modules.", "torch.utils.data.dataset", "torch.utils.data.sampler")
#: The parts of Python, and of the libraries that drive training, whose objects hold data.
_OF_DATA = (
    *("argparse.Namespace", "array.", "builtins.dict", "builtins.list", "builtins.tuple", "builtins.set"),
    *("builtins.frozenset", "builtins.mappingproxy", "collections.", "types.SimpleNamespace"),
    *("torch.amp.", "torch.ao.", "torch.cuda.amp.", "torch.distributed.algorithms.ddp_comm_hooks."),
    *("torch.distributions.", "torch.nn.utils.", "torch.optim.", "torch.quasirandom."),
    *("transformers.cache_utils.", "transformers.configuration_utils.", "transformers.data."),
    *("transformers.generation.configuration_utils.", "transformers.tokenization_utils_base."),
)


@objects.remembered
def _tensorflow_bases(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__ if objects.package_of(base.__module__) in TENSORFLOW)


#: How the name of a `tf.function` ends.
TRACED = " as a tf.function"


def is_traced(cls: type) -> bool:
    """Whether its objects are `tf.function`s."""
    return "Function" in _tensorflow_bases(cls)


def traced_code(value: object) -> object:
    """The function inside a `tf.function`. Any other value is returned as it is."""
    return getattr(value, "python_function", None) if is_traced(type(value)) else value


def is_keras_dataset(cls: type) -> bool:
    return not _tensorflow_bases(cls).isdisjoint(("PyDataset", "Sequence"))


@objects.remembered
def belongs_to_launch(cls: type, *, is_users: bool) -> bool:
    """Whether its objects are files, loggers, progress bars or the like, and not something that training shapes."""
    names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    if any(name.startswith(_TRAINED) for name in names):
        return False
    if (bases := _tensorflow_bases(cls)) & (_WITH_VARIABLES | _PLAIN):
        return bool(bases & _REPORTING_CALLBACKS) or objects.package_of(cls.__module__) in {*REPORTING, "tqdm"}
    if not _OF_THE_LAUNCH.isdisjoint(map(objects.package_of, names)):
        return True
    if is_users or (hasattr(cls, "step") and hasattr(cls, "reset")):  # an environment can be closed, and is training's
        return hasattr(cls, "write") and hasattr(cls, "flush")
    if any(hasattr(cls, name) for name in _OF_RESOURCES):
        return True
    package = objects.package_of(cls.__module__)
    if objects.is_standard(package) and package not in objects.MACHINERY:
        is_machinery = package.lstrip("_") in _OF_THE_PROCESS or issubclass(cls, BaseException)
    else:
        is_machinery = package in objects.MACHINERY | REPORTING
    return is_machinery and not any(name.startswith(_OF_DATA) for name in names)


def is_users(code: Any, home: Container[str] = ()) -> bool:
    """Whether a class or a function is the user's own. `home` names packages that are, although they have a version."""
    package = objects.package_of(code.__module__)
    return package not in objects.MACHINERY and (package in home or not objects.is_library(package, home))


def _is_struct(cls: type) -> bool:
    """Whether it is a named tuple of compiled code, such as `torch.max` returns."""
    return issubclass(cls, tuple) and "n_sequence_fields" in vars(cls)


def make_tuple(cls: Any, items: Iterable[object]) -> object:
    return cls(items) if _is_struct(cls) else tuple.__new__(cls, items)


@objects.remembered
def base_of(cls: type) -> Any:
    """Which of `BASES` a class builds on. None if its objects keep state in compiled code."""
    if _is_struct(cls):
        return tuple
    for base in cls.__mro__:
        if base in BASES.values():
            return base
        is_python = base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE
        if not is_python or type(vars(base).get("__new__")) is types.BuiltinFunctionType:
            break
    return None


def can_build(cls: type) -> bool:
    """Whether a checkpoint may ask for such an object. No code of its class must run, not even when it is dropped."""
    if belongs_to_launch(cls, is_users=is_users(cls)) or _tensorflow_bases(cls) & _WITH_VARIABLES:
        return False
    return base_of(cls) is not None and (is_users(cls) or not hasattr(cls, "__del__"))


def functions_in(namespace: Mapping[str, Any]) -> Iterator[types.FunctionType]:
    """The functions of a module or a class, and those of the module's own classes, without their decorators."""
    for value in list(namespace.values()):
        if isinstance(value, type) and value.__module__ == namespace.get("__name__"):
            yield from functions_in(vars(value))
        value = value.fget if type(value) is property else value
        value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        while type(value := traced_code(value)) is types.FunctionType:
            yield value
            value = vars(value).get("__wrapped__")


def stored_by(bases: Iterable[type]) -> frozenset[str]:
    """The names of the attributes that these classes' own code sets."""
    namespaces: list[Mapping[str, Any]] = list(map(vars, bases))
    namespaces += [{name: one.fset for name, one in own.items() if type(one) is property} for own in namespaces]
    methods = (method for own in namespaces for method in functions_in(own))
    codes = (code for method in methods for code in bytecode.nested(method.__code__))
    return frozenset(one.argval for code in codes for one in dis.get_instructions(code) if one.opname == "STORE_ATTR")


def _digest(code: types.CodeType) -> str:
    constants = [_digest(one) if isinstance(one, types.CodeType) else one for one in code.co_consts]
    return hashlib.sha256(repr([code.co_code, code.co_names, constants]).encode()).hexdigest()[:12]


def code_name(value: Any) -> list[str]:
    """A module, and a path in it. Several lambdas share one, so theirs ends in a digest of their code."""
    if isinstance(value, enum.Enum):
        module, name = code_name(type(value))
        return [module, f"{name}.{value.name}"]
    if isinstance(value, functools.partial):
        module, name = code_name(value.func)
        return [module, f"{name} with arguments"]
    if is_traced(type(value)):
        module, name = code_name(traced_code(value))
        return [module, name + TRACED]
    if not isinstance(value, CODE):
        return code_name(type(value))
    name, function = getattr(value, "__qualname__", ""), getattr(value, "__func__", value)
    if name.endswith("<lambda>") and type(function) is types.FunctionType:
        has_defaults = bool(function.__defaults__ or function.__kwdefaults__)  # its code alone would not make it
        name += f"[{_digest(function.__code__)}{'=' * has_defaults}]"
    elif isinstance(value, types.MethodType) and not isinstance(value.__self__, type):
        name += " of an object"
    return [str(value.__module__).replace("__mp_main__", "__main__"), name]


def find_code(name: list[str]) -> Any:
    """What `code_name` has named, or None. Nothing is imported."""
    module: Any = sys.modules.get(name[0])
    if name[1].endswith("]"):
        return _find_lambda(vars(module), name[1]) if module else None
    found, path = module, name[1].removesuffix(TRACED)
    for part in [path.rpartition(".")[2]] if path.startswith("_VariableFunctions") else path.split("."):
        found = getattr(found, part, None)
    if path != name[1]:
        return found if is_traced(type(found)) else None
    return found if isinstance(found, CODE) else _find_class(name)


def _find_lambda(namespace: dict[str, Any], name: str) -> object:
    """One that stands inside a function, and needs none of its variables."""
    for function in functions_in(namespace):
        for code in bytecode.nested(function.__code__) if function.__globals__ is namespace else ():
            if code.co_name == "<lambda>" and not code.co_freevars and name.endswith(f"[{_digest(code)}]"):
                found = types.FunctionType(code, namespace)
                found.__qualname__ = name.rpartition("[")[0]
                return found
    return None


def _find_class(name: list[str]) -> object:
    """The latest class of that name, which may stand inside a function. Or a member of it, if it is an enum."""
    outer, _, last = name[1].rpartition(".")
    found: Any = None
    for node in objects.walk([("", object)], lambda node: [("", one) for one in type.__subclasses__(node.value)]):
        cls = node.value
        if cls.__qualname__ in (name[1], outer) and code_name(cls)[0] == name[0]:
            found = cls if cls.__qualname__ == name[1] else getattr(cls, "__members__", {}).get(last, found)
    return found
