from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ("limit",)
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    limit: int
    def __init__(self, limit: _Optional[int] = ...) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("version", "job", "memory_target", "ceiling", "bytes", "peak_bytes", "allowance_bytes", "scope", "split", "observing", "overrides", "world_size", "ranks", "tbes", "tables", "workers", "hosts", "warnings", "exhausted", "host_count", "saving_from_more_memory", "saving_from_advice", "held_back", "reached", "uptime_seconds", "refusals", "dropped_statistics", "hosts_under_pressure", "checkpoint_copies", "disk", "objective", "tight")
    class RanksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class TbesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TbeStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TbeStatus, _Mapping]] = ...) -> None: ...
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TableStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TableStatus, _Mapping]] = ...) -> None: ...
    class HostsUnderPressureEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    VERSION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    MEMORY_TARGET_FIELD_NUMBER: _ClassVar[int]
    CEILING_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    OBSERVING_FIELD_NUMBER: _ClassVar[int]
    OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    TBES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EXHAUSTED_FIELD_NUMBER: _ClassVar[int]
    HOST_COUNT_FIELD_NUMBER: _ClassVar[int]
    SAVING_FROM_MORE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    SAVING_FROM_ADVICE_FIELD_NUMBER: _ClassVar[int]
    HELD_BACK_FIELD_NUMBER: _ClassVar[int]
    REACHED_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    HOSTS_UNDER_PRESSURE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_COPIES_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    TIGHT_FIELD_NUMBER: _ClassVar[int]
    version: str
    job: str
    memory_target: int
    ceiling: int
    bytes: int
    peak_bytes: int
    allowance_bytes: int
    scope: str
    split: str
    observing: bool
    overrides: Overrides
    world_size: int
    ranks: _containers.ScalarMap[str, int]
    tbes: _containers.MessageMap[str, TbeStatus]
    tables: _containers.MessageMap[str, TableStatus]
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    hosts: _containers.RepeatedCompositeFieldContainer[HostStatus]
    warnings: _containers.RepeatedScalarFieldContainer[str]
    exhausted: bool
    host_count: int
    saving_from_more_memory: float
    saving_from_advice: float
    held_back: str
    reached: bool
    uptime_seconds: float
    refusals: _containers.RepeatedCompositeFieldContainer[RefusalStatus]
    dropped_statistics: int
    hosts_under_pressure: _containers.ScalarMap[str, int]
    checkpoint_copies: int
    disk: DiskStatus
    objective: str
    tight: bool
    def __init__(self, version: _Optional[str] = ..., job: _Optional[str] = ..., memory_target: _Optional[int] = ..., ceiling: _Optional[int] = ..., bytes: _Optional[int] = ..., peak_bytes: _Optional[int] = ..., allowance_bytes: _Optional[int] = ..., scope: _Optional[str] = ..., split: _Optional[str] = ..., observing: bool = ..., overrides: _Optional[_Union[Overrides, _Mapping]] = ..., world_size: _Optional[int] = ..., ranks: _Optional[_Mapping[str, int]] = ..., tbes: _Optional[_Mapping[str, TbeStatus]] = ..., tables: _Optional[_Mapping[str, TableStatus]] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., hosts: _Optional[_Iterable[_Union[HostStatus, _Mapping]]] = ..., warnings: _Optional[_Iterable[str]] = ..., exhausted: bool = ..., host_count: _Optional[int] = ..., saving_from_more_memory: _Optional[float] = ..., saving_from_advice: _Optional[float] = ..., held_back: _Optional[str] = ..., reached: bool = ..., uptime_seconds: _Optional[float] = ..., refusals: _Optional[_Iterable[_Union[RefusalStatus, _Mapping]]] = ..., dropped_statistics: _Optional[int] = ..., hosts_under_pressure: _Optional[_Mapping[str, int]] = ..., checkpoint_copies: _Optional[int] = ..., disk: _Optional[_Union[DiskStatus, _Mapping]] = ..., objective: _Optional[str] = ..., tight: bool = ...) -> None: ...

class DiskStatus(_message.Message):
    __slots__ = ("target", "bytes", "index_bytes", "file_bytes", "written_bytes", "wait_seconds", "ranks_in_trouble", "held_back")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    INDEX_BYTES_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RANKS_IN_TROUBLE_FIELD_NUMBER: _ClassVar[int]
    HELD_BACK_FIELD_NUMBER: _ClassVar[int]
    target: int
    bytes: int
    index_bytes: int
    file_bytes: int
    written_bytes: int
    wait_seconds: float
    ranks_in_trouble: int
    held_back: str
    def __init__(self, target: _Optional[int] = ..., bytes: _Optional[int] = ..., index_bytes: _Optional[int] = ..., file_bytes: _Optional[int] = ..., written_bytes: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., ranks_in_trouble: _Optional[int] = ..., held_back: _Optional[str] = ...) -> None: ...

class SpillStatus(_message.Message):
    __slots__ = ("ids", "bytes", "share", "keep_limit", "row_bytes", "index_bytes", "spilled", "restored")
    IDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    KEEP_LIMIT_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    INDEX_BYTES_FIELD_NUMBER: _ClassVar[int]
    SPILLED_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    ids: int
    bytes: int
    share: int
    keep_limit: int
    row_bytes: int
    index_bytes: int
    spilled: int
    restored: int
    def __init__(self, ids: _Optional[int] = ..., bytes: _Optional[int] = ..., share: _Optional[int] = ..., keep_limit: _Optional[int] = ..., row_bytes: _Optional[int] = ..., index_bytes: _Optional[int] = ..., spilled: _Optional[int] = ..., restored: _Optional[int] = ...) -> None: ...

class WorkerDisk(_message.Message):
    __slots__ = ("ids", "file_bytes", "wait_seconds", "wait_fraction", "trouble")
    IDS_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FRACTION_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    ids: int
    file_bytes: int
    wait_seconds: float
    wait_fraction: float
    trouble: str
    def __init__(self, ids: _Optional[int] = ..., file_bytes: _Optional[int] = ..., wait_seconds: _Optional[float] = ..., wait_fraction: _Optional[float] = ..., trouble: _Optional[str] = ...) -> None: ...

class RefusalStatus(_message.Message):
    __slots__ = ("code", "cause", "attempts", "seconds_ago")
    CODE_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_AGO_FIELD_NUMBER: _ClassVar[int]
    code: str
    cause: str
    attempts: int
    seconds_ago: float
    def __init__(self, code: _Optional[str] = ..., cause: _Optional[str] = ..., attempts: _Optional[int] = ..., seconds_ago: _Optional[float] = ...) -> None: ...

class Overrides(_message.Message):
    __slots__ = ("memory_target", "paused", "ceiling")
    MEMORY_TARGET_FIELD_NUMBER: _ClassVar[int]
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    CEILING_FIELD_NUMBER: _ClassVar[int]
    memory_target: int
    paused: bool
    ceiling: int
    def __init__(self, memory_target: _Optional[int] = ..., paused: bool = ..., ceiling: _Optional[int] = ...) -> None: ...

class TbeStatus(_message.Message):
    __slots__ = ("ids", "trigger_count", "bytes", "share")
    IDS_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_COUNT_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    ids: int
    trigger_count: int
    bytes: int
    share: int
    def __init__(self, ids: _Optional[int] = ..., trigger_count: _Optional[int] = ..., bytes: _Optional[int] = ..., share: _Optional[int] = ...) -> None: ...

class TableStatus(_message.Message):
    __slots__ = ("tbe", "ids", "bytes", "share", "trigger_count", "keep_limit", "trigger_count_per_rank", "row_bytes", "shards", "blocks", "replicas", "evictable", "evicted", "evicted_bytes", "lookups", "misses", "turned_away", "returns", "advice", "at_floor", "spill", "dropped", "dropped_by")
    class DroppedByEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TBE_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_COUNT_FIELD_NUMBER: _ClassVar[int]
    KEEP_LIMIT_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_COUNT_PER_RANK_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    EVICTABLE_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    TURNED_AWAY_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    AT_FLOOR_FIELD_NUMBER: _ClassVar[int]
    SPILL_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_BY_FIELD_NUMBER: _ClassVar[int]
    tbe: str
    ids: int
    bytes: int
    share: int
    trigger_count: int
    keep_limit: int
    trigger_count_per_rank: int
    row_bytes: int
    shards: int
    blocks: int
    replicas: int
    evictable: bool
    evicted: int
    evicted_bytes: int
    lookups: int
    misses: int
    turned_away: int
    returns: int
    advice: Advice
    at_floor: str
    spill: SpillStatus
    dropped: int
    dropped_by: _containers.ScalarMap[str, int]
    def __init__(self, tbe: _Optional[str] = ..., ids: _Optional[int] = ..., bytes: _Optional[int] = ..., share: _Optional[int] = ..., trigger_count: _Optional[int] = ..., keep_limit: _Optional[int] = ..., trigger_count_per_rank: _Optional[int] = ..., row_bytes: _Optional[int] = ..., shards: _Optional[int] = ..., blocks: _Optional[int] = ..., replicas: _Optional[int] = ..., evictable: bool = ..., evicted: _Optional[int] = ..., evicted_bytes: _Optional[int] = ..., lookups: _Optional[int] = ..., misses: _Optional[int] = ..., turned_away: _Optional[int] = ..., returns: _Optional[int] = ..., advice: _Optional[_Union[Advice, _Mapping]] = ..., at_floor: _Optional[str] = ..., spill: _Optional[_Union[SpillStatus, _Mapping]] = ..., dropped: _Optional[int] = ..., dropped_by: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Advice(_message.Message):
    __slots__ = ("share", "saving_from_more_memory", "byte_value", "miss_cost", "share_for_loss")
    SHARE_FIELD_NUMBER: _ClassVar[int]
    SAVING_FROM_MORE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    BYTE_VALUE_FIELD_NUMBER: _ClassVar[int]
    MISS_COST_FIELD_NUMBER: _ClassVar[int]
    SHARE_FOR_LOSS_FIELD_NUMBER: _ClassVar[int]
    share: int
    saving_from_more_memory: float
    byte_value: float
    miss_cost: float
    share_for_loss: int
    def __init__(self, share: _Optional[int] = ..., saving_from_more_memory: _Optional[float] = ..., byte_value: _Optional[float] = ..., miss_cost: _Optional[float] = ..., share_for_loss: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("rank", "host", "state", "seconds_since_report", "step", "ids", "bytes", "charged_bytes", "allowance_bytes", "full", "memory", "disk")
    class MemoryEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierStatus, _Mapping]] = ...) -> None: ...
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_SINCE_REPORT_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CHARGED_BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    FULL_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    rank: int
    host: str
    state: str
    seconds_since_report: float
    step: int
    ids: int
    bytes: int
    charged_bytes: int
    allowance_bytes: int
    full: bool
    memory: _containers.MessageMap[str, TierStatus]
    disk: WorkerDisk
    def __init__(self, rank: _Optional[int] = ..., host: _Optional[str] = ..., state: _Optional[str] = ..., seconds_since_report: _Optional[float] = ..., step: _Optional[int] = ..., ids: _Optional[int] = ..., bytes: _Optional[int] = ..., charged_bytes: _Optional[int] = ..., allowance_bytes: _Optional[int] = ..., full: bool = ..., memory: _Optional[_Mapping[str, TierStatus]] = ..., disk: _Optional[_Union[WorkerDisk, _Mapping]] = ...) -> None: ...

class HostStatus(_message.Message):
    __slots__ = ("name", "ranks", "free_bytes", "memory", "pressure", "shortfall_bytes")
    class MemoryEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: TierStatus
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[TierStatus, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    PRESSURE_FIELD_NUMBER: _ClassVar[int]
    SHORTFALL_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    ranks: int
    free_bytes: int
    memory: _containers.MessageMap[str, TierStatus]
    pressure: str
    shortfall_bytes: int
    def __init__(self, name: _Optional[str] = ..., ranks: _Optional[int] = ..., free_bytes: _Optional[int] = ..., memory: _Optional[_Mapping[str, TierStatus]] = ..., pressure: _Optional[str] = ..., shortfall_bytes: _Optional[int] = ...) -> None: ...

class TierStatus(_message.Message):
    __slots__ = ("dynamic_bytes", "static_bytes", "dense_bytes", "kjt_bytes", "usable_bytes", "usage")
    DYNAMIC_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATIC_BYTES_FIELD_NUMBER: _ClassVar[int]
    DENSE_BYTES_FIELD_NUMBER: _ClassVar[int]
    KJT_BYTES_FIELD_NUMBER: _ClassVar[int]
    USABLE_BYTES_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    dynamic_bytes: int
    static_bytes: int
    dense_bytes: int
    kjt_bytes: int
    usable_bytes: int
    usage: float
    def __init__(self, dynamic_bytes: _Optional[int] = ..., static_bytes: _Optional[int] = ..., dense_bytes: _Optional[int] = ..., kjt_bytes: _Optional[int] = ..., usable_bytes: _Optional[int] = ..., usage: _Optional[float] = ...) -> None: ...

class GetHistoryRequest(_message.Message):
    __slots__ = ("limit", "table", "id", "folded")
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FOLDED_FIELD_NUMBER: _ClassVar[int]
    limit: int
    table: str
    id: int
    folded: bool
    def __init__(self, limit: _Optional[int] = ..., table: _Optional[str] = ..., id: _Optional[int] = ..., folded: bool = ...) -> None: ...

class GetHistoryResponse(_message.Message):
    __slots__ = ("decisions", "share_changes", "disk_periods", "events")
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    SHARE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    DISK_PERIODS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    share_changes: _containers.RepeatedCompositeFieldContainer[ShareChange]
    disk_periods: _containers.RepeatedCompositeFieldContainer[DiskPeriod]
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., share_changes: _Optional[_Iterable[_Union[ShareChange, _Mapping]]] = ..., disk_periods: _Optional[_Iterable[_Union[DiskPeriod, _Mapping]]] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("time", "name", "warning", "details")
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    time: float
    name: str
    warning: bool
    details: _containers.ScalarMap[str, str]
    def __init__(self, time: _Optional[float] = ..., name: _Optional[str] = ..., warning: bool = ..., details: _Optional[_Mapping[str, str]] = ...) -> None: ...

class DiskPeriod(_message.Message):
    __slots__ = ("time", "seconds", "wait_seconds", "tables")
    class TablesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: RowMoves
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[RowMoves, _Mapping]] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    time: float
    seconds: float
    wait_seconds: float
    tables: _containers.MessageMap[str, RowMoves]
    def __init__(self, time: _Optional[float] = ..., seconds: _Optional[float] = ..., wait_seconds: _Optional[float] = ..., tables: _Optional[_Mapping[str, RowMoves]] = ...) -> None: ...

class RowMoves(_message.Message):
    __slots__ = ("spilled", "restored", "dropped", "ids", "disk_ids")
    SPILLED_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    DISK_IDS_FIELD_NUMBER: _ClassVar[int]
    spilled: int
    restored: int
    dropped: int
    ids: int
    disk_ids: int
    def __init__(self, spilled: _Optional[int] = ..., restored: _Optional[int] = ..., dropped: _Optional[int] = ..., ids: _Optional[int] = ..., disk_ids: _Optional[int] = ...) -> None: ...

class ShareChange(_message.Message):
    __slots__ = ("time", "applied", "cause", "moves", "saving_from_more_memory")
    class MovesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ShareMove
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ShareMove, _Mapping]] = ...) -> None: ...
    TIME_FIELD_NUMBER: _ClassVar[int]
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    SAVING_FROM_MORE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    time: float
    applied: bool
    cause: str
    moves: _containers.MessageMap[str, ShareMove]
    saving_from_more_memory: float
    def __init__(self, time: _Optional[float] = ..., applied: bool = ..., cause: _Optional[str] = ..., moves: _Optional[_Mapping[str, ShareMove]] = ..., saving_from_more_memory: _Optional[float] = ...) -> None: ...

class ShareMove(_message.Message):
    __slots__ = ("before", "after")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    before: int
    after: int
    def __init__(self, before: _Optional[int] = ..., after: _Optional[int] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("id", "time", "tbe", "reasons", "cause", "counts", "victims", "state", "seconds", "error", "on_disk", "fold")
    class CountsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class VictimsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Victim
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Victim, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    TBE_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    VICTIMS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ON_DISK_FIELD_NUMBER: _ClassVar[int]
    FOLD_FIELD_NUMBER: _ClassVar[int]
    id: int
    time: float
    tbe: str
    reasons: _containers.RepeatedScalarFieldContainer[str]
    cause: str
    counts: _containers.ScalarMap[str, int]
    victims: _containers.MessageMap[str, Victim]
    state: str
    seconds: float
    error: str
    on_disk: bool
    fold: Fold
    def __init__(self, id: _Optional[int] = ..., time: _Optional[float] = ..., tbe: _Optional[str] = ..., reasons: _Optional[_Iterable[str]] = ..., cause: _Optional[str] = ..., counts: _Optional[_Mapping[str, int]] = ..., victims: _Optional[_Mapping[str, Victim]] = ..., state: _Optional[str] = ..., seconds: _Optional[float] = ..., error: _Optional[str] = ..., on_disk: bool = ..., fold: _Optional[_Union[Fold, _Mapping]] = ...) -> None: ...

class Fold(_message.Message):
    __slots__ = ("decisions", "since", "freed")
    class FreedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    SINCE_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    decisions: int
    since: float
    freed: _containers.ScalarMap[str, int]
    def __init__(self, decisions: _Optional[int] = ..., since: _Optional[float] = ..., freed: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Victim(_message.Message):
    __slots__ = ("keep", "asked", "freed", "spilled")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    ASKED_FIELD_NUMBER: _ClassVar[int]
    FREED_FIELD_NUMBER: _ClassVar[int]
    SPILLED_FIELD_NUMBER: _ClassVar[int]
    keep: int
    asked: int
    freed: int
    spilled: int
    def __init__(self, keep: _Optional[int] = ..., asked: _Optional[int] = ..., freed: _Optional[int] = ..., spilled: _Optional[int] = ...) -> None: ...

class EvictRequest(_message.Message):
    __slots__ = ("table", "tbe", "spilled_table", "spilled_tbe", "keep", "dry_run")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TBE_FIELD_NUMBER: _ClassVar[int]
    SPILLED_TABLE_FIELD_NUMBER: _ClassVar[int]
    SPILLED_TBE_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    table: str
    tbe: str
    spilled_table: str
    spilled_tbe: str
    keep: int
    dry_run: bool
    def __init__(self, table: _Optional[str] = ..., tbe: _Optional[str] = ..., spilled_table: _Optional[str] = ..., spilled_tbe: _Optional[str] = ..., keep: _Optional[int] = ..., dry_run: bool = ...) -> None: ...

class EvictResponse(_message.Message):
    __slots__ = ("decision", "why_not", "busy")
    DECISION_FIELD_NUMBER: _ClassVar[int]
    WHY_NOT_FIELD_NUMBER: _ClassVar[int]
    BUSY_FIELD_NUMBER: _ClassVar[int]
    decision: Decision
    why_not: str
    busy: bool
    def __init__(self, decision: _Optional[_Union[Decision, _Mapping]] = ..., why_not: _Optional[str] = ..., busy: bool = ...) -> None: ...

class SetPausedRequest(_message.Message):
    __slots__ = ("paused",)
    PAUSED_FIELD_NUMBER: _ClassVar[int]
    paused: bool
    def __init__(self, paused: bool = ...) -> None: ...

class SetPausedResponse(_message.Message):
    __slots__ = ("stored",)
    STORED_FIELD_NUMBER: _ClassVar[int]
    stored: bool
    def __init__(self, stored: bool = ...) -> None: ...

class SetTargetRequest(_message.Message):
    __slots__ = ("memory_target", "force", "ceiling")
    MEMORY_TARGET_FIELD_NUMBER: _ClassVar[int]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    CEILING_FIELD_NUMBER: _ClassVar[int]
    memory_target: int
    force: bool
    ceiling: int
    def __init__(self, memory_target: _Optional[int] = ..., force: bool = ..., ceiling: _Optional[int] = ...) -> None: ...

class SetTargetResponse(_message.Message):
    __slots__ = ("stored", "warning")
    STORED_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    stored: bool
    warning: str
    def __init__(self, stored: bool = ..., warning: _Optional[str] = ...) -> None: ...

class ClearOverridesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClearOverridesResponse(_message.Message):
    __slots__ = ("stored",)
    STORED_FIELD_NUMBER: _ClassVar[int]
    stored: bool
    def __init__(self, stored: bool = ...) -> None: ...

class RemoveRankRequest(_message.Message):
    __slots__ = ("rank",)
    RANK_FIELD_NUMBER: _ClassVar[int]
    rank: int
    def __init__(self, rank: _Optional[int] = ...) -> None: ...

class RemoveRankResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
