"""Loading what is saved beside a model. A new object may lack state that it gets only by running, so homes are made."""

from typing import Any

from torch.optim import Optimizer

from evictd_core.errors import InputError
from evictd_worker.distributed.checkpoint import nesting, optimizers, rank_extras, schedules
from evictd_worker.distributed.checkpoint.dense import StateLoad
from evictd_worker.distributed.checkpoint.nesting import KeyPath, key_of
from evictd_worker.distributed.checkpoint.stored import Stored
from evictd_worker.ranks import rank_and_world


class MisfitError(InputError):
    """The extra is not there, or is of another kind. With `strict=False` it is left as it is."""


class ExtraLoad(StateLoad):
    """One entry of `extra`. It takes all its state or none, unless that goes by name, as a module's does."""

    def __init__(self, stored: Stored, extra: dict[str, Any], name: str, beside: KeyPath) -> None:
        super().__init__(stored)
        self._extra, self._name = extra, name
        # Paths here begin with the name, wherever the checkpoint has it.
        self._state = {name: nesting.state_of_extra(name, extra[name])}
        self._owners = dict(nesting.statefuls(extra[name], (name,)))
        self._unstored = [
            (path + within, value)
            for path, owner in (self._owners.items() if stored.manifest else ())
            for within, value in schedules.take_out(owner, nesting.get(self._state, path))
        ]
        self.cautions: list[str] = []
        self.of_other_ranks: set[str] = set()
        root = self._find_root(str(name), beside)
        self.keys = stored.under(root)
        paths = {key: (name, *stored.with_numbers(path)[len(root) :]) for key, path in self.keys.items()}

        present = {key_of(path): value for path, value in nesting.leaves(self._state)}
        for path, owner in self._owners.items():
            optimizers.forget_steps(owner, nesting.get(self._state, path))
        self._match({key_of(path): key for key, path in paths.items()})
        self._check_owners()
        for key, path in paths.items():
            if key not in self.claimed:
                self._make_home(key, path, present.get(key_of(path)), lists=self.keys[key][len(root) - 1 :])
        self._check_owners()

    def commit(self) -> None:
        super().commit()
        for path, value in self._unstored:
            nesting.put(self._state, path, value)
        for path, owner in self._owners.items():
            optimizers.make_room(owner, nesting.get(self._state, path))
        self._extra[self._name] = nesting.restore(self._extra[self._name], self._state[self._name])
        if manifest := self._stored.manifest:
            for path, owner in self._owners.items():
                schedules.resume(owner, manifest.schedules.get(key_of(path), {}))

    def _find_root(self, name: str, beside: KeyPath) -> KeyPath:
        manifest, (rank, world) = self._stored.manifest, rank_and_world()
        if not (manifest and name in manifest.separate_extras):
            return (*beside, name) if self._stored.under((*beside, name)) else (name,)
        names = {rank_extras.own_name(name, other) for other in range(manifest.ranks)}
        self.of_other_ranks = {key for key, path in self._stored.paths.items() if path[0] in names}
        if world == manifest.ranks:
            return (rank_extras.own_name(name, rank),)
        text = f"each of {manifest.ranks} ranks had its own {name!r}, and there are {world} now"
        if any(isinstance(owner, Optimizer) for owner in self._owners.values()):
            raise MisfitError(text)
        self.cautions.append(f"{text}, so all get the first rank's")
        return (name,)

    def _match(self, keys: dict[str, str]) -> None:
        for path, value in list(nesting.leaves(self._state)):
            own = key_of(path)
            if own in keys:
                nesting.put(self._state, path, self._claim(keys[own], value))
            elif self.keys and optimizers.goes_by_name(self._owner_of(path)[1]):
                self.missing.append(own)
            elif not any(other.startswith(f"{own}.") for other in keys):
                raise MisfitError(f"it has no {own if self.keys else self._name!r}")

    def _make_home(self, key: str, path: KeyPath, present: Any, lists: KeyPath) -> None:
        where, owner = self._owner_of(path)
        path = optimizers.with_numbers(self._state, path)
        within = path[len(where) :]
        if optimizers.goes_by_name(owner) and not optimizers.awaits(owner, within):
            return
        stored = self._stored.tensors.get(key)
        if stored is None:
            present = None
        elif getattr(present, "shape", None) != stored.shape:
            present = optimizers.blank(owner, nesting.get(self._state, where), within, stored)
        nesting.put(self._state, path, self._claim(key, present), lists)

    def _owner_of(self, path: KeyPath) -> tuple[KeyPath, Any]:
        return next(((at, each) for at, each in self._owners.items() if path[: len(at)] == at), ((), None))

    def _check_owners(self) -> None:
        for path, owner in self._owners.items():
            if reason := optimizers.misfit(owner, nesting.get(self._state, path)):
                raise MisfitError(f"{key_of(path)!r} {reason}")
