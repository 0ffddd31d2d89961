"""Taking one container apart and making another like it, without running any of its class's code.

Its items and attributes are read where Python keeps them. So a wrapper gives up the dict or list
inside it, and a lazy sequence is never asked for an item.
"""

import ctypes
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType
from typing import Any

ATOMS: frozenset[type] = frozenset({int, float, bool, str, bytes, bytearray, range, type(None)})
_BASES = (OrderedDict, defaultdict, dict, list, deque, tuple, MappingProxyType, object)
_MAPPINGS = (OrderedDict, defaultdict, dict, MappingProxyType)
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which no Python class has

Name = str | MemberDescriptorType  # of an attribute: in __dict__, or a slot

# A class can hide the real __dict__ behind a property.
_namespace_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def _is_struct(kind: type) -> bool:
    """As what torch.max returns."""
    return "n_sequence_fields" in vars(kind)


@cache
def base_of(kind: type) -> Any:
    """The built-in type that holds an instance's state, or None if other compiled code does."""
    base: Any = next(base for base in _BASES if base in kind.__mro__)
    makers = (vars(each).get("__new__") for each in kind.__mro__)
    maker = next(each for each in makers if isinstance(each, BuiltinFunctionType))
    is_compiled = any(each.__flags__ & _IMMUTABLE for each in {*kind.__mro__} - {*base.__mro__})
    return base if (maker is base.__new__ and not is_compiled) or _is_struct(kind) else None


def is_container(thing: object) -> bool:
    kind: type = type(thing)
    return is_container_type(kind)


@cache
def is_container_type(kind: type) -> bool:
    is_tree = issubclass(kind, Mapping | Sequence) or is_dataclass(kind)
    return is_tree and base_of(kind) is not None


@cache
def _slots_of(kind: type) -> list[MemberDescriptorType]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _namespace(thing: Any) -> dict[Name, Any]:
    return _namespace_of(ctypes.py_object(thing), None) if type(thing).__dictoffset__ else {}


def attributes_of(thing: Any) -> dict[Name, Any]:
    found = {} if (namespace := _namespace(thing)) is thing else dict(namespace)
    kind: type = type(thing)
    for slot in _slots_of(kind):
        with suppress(AttributeError):  # it is empty
            found[slot] = slot.__get__(thing)
    return found


def set_attributes(thing: Any, attributes: Iterable[tuple[Name, Any]]) -> None:
    namespace = _namespace(thing)
    for name, value in attributes:
        if isinstance(name, MemberDescriptorType):
            name.__set__(thing, value)
        else:
            namespace[name] = value


def keep_own_namespace(original: Any, made: Any) -> None:
    """For a dict whose items are its attributes."""
    if issubclass(type(original), dict) and _namespace(original) is original:
        object.__setattr__(made, "__dict__", made)


class Contents:
    """parts has a container's items, and then those of its attributes that may lead to tensors."""

    def __init__(self, container: Any) -> None:
        kind: type = type(container)
        self.container, self.base = container, base_of(kind)
        self._keys: Sequence[Any]
        if self.base in _MAPPINGS:
            items = dict(self.base.items(container))
            self._keys, self.parts = [*items], [*items.values()]
        else:
            self.parts = [] if self.base is object else [*self.base.__iter__(container)]
            self._keys = range(len(self.parts))
        self._names: list[Name] = []
        self.wraps_dict = False  # a mapping whose first part is the dict that has its items
        if kind not in (dict, list, tuple) and (attributes := attributes_of(container)):
            self._add_attributes(kind, attributes)
        # The parts from here on are a mapping's attributes, which may hold its items again.
        self.first_echo = len(self._keys) if self.base in _MAPPINGS else len(self.parts)
        self.first_echo = 1 if self.wraps_dict else self.first_echo

    def _add_attributes(self, kind: type, attributes: dict[Name, Any]) -> None:
        names = [name for name, value in attributes.items() if type(value) not in ATOMS]
        if self.base is object and issubclass(kind, Mapping):
            names.sort(key=lambda name: not issubclass(type(attributes[name]), dict))
            self.wraps_dict = bool(names) and issubclass(type(attributes[names[0]]), dict)
        elif self.base is object and issubclass(kind, Sequence) and not is_dataclass(kind):
            # Its items are in a container. A tensor beside that may be the table behind lazy items.
            names = [name for name in names if is_container(attributes[name])]
        self._names = names
        self.parts += [attributes[name] for name in names]

    def label(self, index: int) -> str:
        """As a program would write that part."""
        if index < len(self._keys):
            return f"[{self._keys[index]!r}]"
        name = self._names[index - len(self._keys)]
        return f".{getattr(name, '__name__', name)}"

    def new_tuple(self) -> Any:
        kind, items = type(self.container), self.parts[: len(self._keys)]
        return kind(items) if _is_struct(kind) else tuple.__new__(kind, items)

    def new_empty(self) -> Any:
        if self.base is MappingProxyType:
            self._proxied: dict[Any, Any] = {}
            return MappingProxyType(self._proxied)
        made = self.base.__new__(type(self.container))
        if self.base is defaultdict:
            defaultdict.__init__(made, self.container.default_factory)
        keep_own_namespace(self.container, made)
        return made

    def fill(self, target: Any) -> None:
        """Writes the parts to a new container, or to the original."""
        base, count = self.base, len(self._keys)
        items = zip(self._keys, self.parts, strict=False)
        if base is OrderedDict:
            for key, item in items:
                OrderedDict.__setitem__(target, key, item)
        elif base in _MAPPINGS:
            dict.update(self._proxied if base is MappingProxyType else target, items)
        elif base is list:
            list.__init__(target, self.parts[:count])
        elif base is deque:
            deque.__init__(target, self.parts[:count], self.container.maxlen)
        if type(target) in (dict, list, tuple):
            return
        attributes = attributes_of(self.container)
        attributes.update(zip(self._names, self.parts[count:], strict=True))
        set_attributes(target, attributes.items())
