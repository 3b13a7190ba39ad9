"""What to tell an operator who names a table or a TBE that the job does not have."""

import difflib
from collections.abc import Collection

from evictd.job.catalog import Catalog
from evictd.job.refusals import Code, Refusal
from evictd_core.tables import MAX_NAME_LENGTH

_MOST_LISTED = 20


def table_names(catalog: Catalog) -> list[str]:
    return [table.name for table in catalog.tables if not table.is_stand_in]


def no_table(name: str, names: Collection[str], catalog: Catalog, *, for_a_tbe: str) -> Refusal:
    """`for_a_tbe` is the advice if a TBE was named instead."""
    if own := [t.name for t in catalog.tables if t.definition.tbe == name and not t.is_stand_in]:
        return Refusal(Code.NOT_FOUND, f"{name!r} is a TBE, not a table; {for_a_tbe}: {_listed(own)}")
    return _not_found("table", name, names)


def no_tbe(kind: str, name: str, names: Collection[str], catalog: Catalog) -> Refusal:
    if name in table_names(catalog) and name != (tbe := catalog.by_name[name].definition.tbe):
        return Refusal(Code.NOT_FOUND, f"{name!r} is a table of the TBE {tbe!r}; leave out --tbe")
    return _not_found(kind, name, names)


def _not_found(kind: str, name: str, names: Collection[str]) -> Refusal:
    name = name[:MAX_NAME_LENGTH]
    # Comparing is slow for many long names, and the event loop waits for it.
    is_cheap = len(name) * sum(map(len, names)) < 2**21
    guesses = difflib.get_close_matches(name, names, n=1) if is_cheap else []
    guess = f" (did you mean {guesses[0]!r}?)" if guesses else ""
    return Refusal(Code.NOT_FOUND, f"there is no {kind} named {name!r}; the job has {_listed(names)}{guess}")


def _listed(names: Collection[str]) -> str:
    return (
        ", ".join(map(repr, sorted(names)[:_MOST_LISTED])) + ", ..." * (len(names) > _MOST_LISTED) or "none"
    )
