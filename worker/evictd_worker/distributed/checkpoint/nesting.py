"""Nested state, and the flat keys under which `torch.distributed.checkpoint` stores it."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.distributed.checkpoint.stateful import Stateful

from evictd_core.errors import InputError

KeyPath: TypeAlias = tuple[Any, ...]


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def children(value: object) -> list[tuple[Any, Any]] | None:
    """None for a leaf. A list is one unless it holds tensors or more branches."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list) and any(
        isinstance(each, Tensor) or children(each) is not None for each in value
    ):
        return list(enumerate(value))
    return None


def leaves(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if (below := children(value)) is None:
        yield path, value
    for key, each in below or ():
        yield from leaves(each, (*path, key))


def number_keys(value: object, path: KeyPath = ()) -> Iterator[str]:
    for key, each in children(value) or ():
        if isinstance(value, Mapping) and type(key) is int:
            yield key_of((*path, key))
        yield from number_keys(each, (*path, key))


def statefuls(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """The objects with a `state_dict`, at any depth."""
    if isinstance(value, Stateful):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from statefuls(each, (*path, key))


def state_of_extra(name: str, value: Any) -> Any:
    try:
        return state_of(value)
    except Exception as error:
        raise InputError(f"the state_dict() of {name!r} raised {error!r:.300}") from error


def state_of(value: Any) -> Any:
    """With each object's `state_dict` in its place. All branches are new, and the leaves are shared."""
    if isinstance(value, Stateful):
        return copy_branches(value.state_dict())
    if isinstance(value, Mapping):
        return {key: state_of(each) for key, each in value.items()}
    if isinstance(value, list | tuple) and any(statefuls(value)):
        return list(map(state_of, value))
    return copy_branches(value)


def copy_branches(value: Any) -> Any:
    if (below := children(value)) is None:
        return value
    branch: Any = copy.copy(value) if isinstance(value, dict | list) else {}  # A subclass keeps its type.
    for key, each in below:
        branch[key] = copy_branches(each)
    return branch


def get(state: Any, path: KeyPath) -> Any:
    for key in path:
        state = state[key]
    return state


def put(state: Any, path: KeyPath, value: object, lists: KeyPath = ()) -> None:
    """Make what branches are missing: lists for those keys of `path` that are ints in `lists`, and else dicts."""
    for depth, key in enumerate(path):
        if isinstance(state, list):
            state += [None] * (key + 1 - len(state))
        if depth == len(path) - 1:
            state[key] = value
        elif not isinstance(state[key] if isinstance(state, list) else state.get(key), dict | list):
            state[key] = [] if lists and isinstance(lists[depth + 1], int) else {}
        state = state[key]


def restore(value: Any, state: Any) -> Any:
    """Undo `state_of`, in place wherever `value` allows."""
    if isinstance(value, Stateful):
        value.load_state_dict(state)
    elif isinstance(value, MutableMapping) and isinstance(state, Mapping):
        for key, each in state.items():
            value[key] = restore(value.get(key), each)
    elif isinstance(value, Mapping | list | tuple) and any(statefuls(value)):
        for path, each in statefuls(value):
            each.load_state_dict(get(state, path))
    elif isinstance(value, list) and children(state) is not None:
        value[:] = state
    else:
        return state
    return value
