"""Parses a pickle without unpickling it: a call that it asks for is only written down."""

import pickletools
from typing import Any

from cachectl.values.parsing import Budget, Instance, as_key
from cachectl.values.plain import Members, text_or_bytes

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE"),
    *("BINBYTES", "BINBYTES8", "SHORT_BINBYTES"),
}
_LONGEST_NAME = 500


class Call(Instance):
    """Of the class or function `name`, with the arguments in `content`."""

    def __init__(self, name: str, arguments: Any) -> None:
        super().__init__(name, content=arguments)
        self.state: Any = None
        self.items: list[Any] = []  # if it is a kind of list; a kind of dict has `fields`


def parse(raw: bytes) -> Any:
    machine, budget = _Machine(), Budget()
    for opcode, argument, place in pickletools.genops(raw):
        if opcode.name != "STOP":
            budget.spend()
            machine.step(opcode.name, argument)
        elif place != len(raw) - 1:
            raise ValueError("more follows")
    (value,) = machine.stack
    return value


def _named(module: Any, name: Any) -> Instance:
    if len(module) + len(name) > _LONGEST_NAME:
        raise ValueError("too long")
    return Instance(".".join((module, name)))


def _call(callee: Instance, arguments: Any) -> Instance:
    match callee.name, arguments:
        case "builtins.getattr" | "__builtin__.getattr", (Instance(name=owner), str(name)):
            return _named(owner, name)
        case "copyreg._reconstructor" | "copy_reg._reconstructor", (Instance(name=name), _, state):
            return Call(name, () if state is None else (state,))
    return Call(callee.name, arguments)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below: list[list[Any]] = []  # the stack under each mark
        self._memo: dict[int, Any] = {}

    def _to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._below.pop()
        return items

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        (target.items if isinstance(target, Call) else target).extend(items)

    def _update(self, items: list[Any]) -> None:
        target = self.stack[-1]
        pairs = zip(map(as_key, items[::2]), items[1::2], strict=True)
        (target.fields if isinstance(target, Call) else target).update(pairs)

    def step(self, name: str, argument: Any) -> None:
        match name:
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument & 0xFFFFFFFF] = self.stack[-1]
            case "MARK":
                self._below.append(self.stack)
                self.stack = []
            case "APPEND":
                self._extend(self._pop(1))
            case "APPENDS" | "ADDITEMS":
                self._extend(self._to_mark())
            case "SETITEM":
                self._update(self._pop(2))
            case "SETITEMS":
                self._update(self._to_mark())
            case "DICT":
                items = self._to_mark()
                self.stack.append({})
                self._update(items)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._to_mark()
            case "PROTO" | "FRAME":
                pass
            case _:
                made = self._make(name, argument)  # which can change the stack
                self.stack.append(made)

    def _make(self, name: str, argument: Any) -> Any:
        if name in _LITERALS:
            return argument
        match name:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST":
                return []
            case "EMPTY_SET":
                return Members()
            case "LIST":
                return self._to_mark()
            case "FROZENSET":
                return Members(self._to_mark())
            case "TUPLE":
                return tuple(self._to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(name[-1])))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":  # Python 2's
                return text_or_bytes(argument.encode("latin-1"))
            case "BYTEARRAY8":
                return bytes(argument)
            case "GLOBAL":
                return _named(*argument.split(" "))
            case "STACK_GLOBAL":
                return _named(*self._pop(2))
            case "REDUCE" | "NEWOBJ":
                return _call(*self._pop(2))
            case "NEWOBJ_EX":
                return _call(*self._pop(3)[:2])
        return _CONSTANTS[name]
