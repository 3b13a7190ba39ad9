"""The config file that puts a replayed run into production."""

import json
from dataclasses import asdict

from evictd.config import FORMAT_VERSION, KEYS, RESTART_KEYS, Config, TableConfig
from evictd.trials.replay.results import Run

_PER_RANK_KEYS = {
    "trigger_count": "training_id_eviction_trigger_count",
    "keep_count": "training_id_keep_count",
}


def config_text(run: Run) -> str:
    """The run's settings, and enough about its tables for `evictd check` and `evictd explain`."""
    defaults = Config(memory_target="auto")
    dtypes = sorted({table.dtype for table in run.tables.values()})
    lines = [
        f"# In evictd replay these settings missed {run.miss_rate:.2%} of lookups.",
        f'# The policy is set in the trainer: Table(..., policy="{run.policy}").',
        f"# Rows are sized for {run.optimizer}, with weights in {' and '.join(dtypes)}.",
        f"version = {FORMAT_VERSION}",
        f"memory_target = {_exact_size(run.memory_target)}",
        f"split = {_toml(run.split)}",
    ]
    for key in KEYS:
        value = getattr(run.config, key)
        if key not in ("memory_target", "split", *RESTART_KEYS) and value != getattr(defaults, key):
            lines.append(f"{key} = {_toml(value)}")
    for name, result in run.tables.items():
        measured = {"tbe": result.tbe, "row_bytes": result.row_bytes, "fixed_bytes": result.fixed_bytes}
        if run.disk and name in run.disk.tables:
            measured |= {"spill": True, "disk_row_bytes": run.disk.tables[name].row_bytes}
        settings = asdict(run.config.table(name) or TableConfig()) | measured
        renamed = _PER_RANK_KEYS if settings.pop("counts_per_rank") else {}
        lines += ["", f"[tables.{_toml(name)}]"]
        lines += [
            f"{renamed.get(key, key)} = {_toml(value)}"
            for key, value in settings.items()
            if value != getattr(TableConfig(), key)
        ]
    return "\n".join(lines) + "\n"


def _exact_size(size: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size % 2**power == 0:
            return f'"{size >> power}{unit}"'
    return f"{size:_}"


def _toml(value: object) -> str:
    """JSON's scalars are TOML's too, but for DEL, which TOML wants escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
