from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AttachRequest(_message.Message):
    __slots__ = ("hello", "report")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    report: Report
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ...) -> None: ...

class AttachResponse(_message.Message):
    __slots__ = ("grant", "pace", "command")
    GRANT_FIELD_NUMBER: _ClassVar[int]
    PACE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    grant: Grant
    pace: Pace
    command: Command
    def __init__(self, grant: _Optional[_Union[Grant, _Mapping]] = ..., pace: _Optional[_Union[Pace, _Mapping]] = ..., command: _Optional[_Union[Command, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "job", "rank", "world_size", "incarnation", "host", "tbes", "footprint", "last_command_id", "report", "newest_protocol", "memory_limit_id")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    TBES_FIELD_NUMBER: _ClassVar[int]
    FOOTPRINT_FIELD_NUMBER: _ClassVar[int]
    LAST_COMMAND_ID_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    NEWEST_PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_ID_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    rank: int
    world_size: int
    incarnation: str
    host: str
    tbes: _containers.RepeatedCompositeFieldContainer[Tbe]
    footprint: Footprint
    last_command_id: int
    report: Report
    newest_protocol: int
    memory_limit_id: str
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., incarnation: _Optional[str] = ..., host: _Optional[str] = ..., tbes: _Optional[_Iterable[_Union[Tbe, _Mapping]]] = ..., footprint: _Optional[_Union[Footprint, _Mapping]] = ..., last_command_id: _Optional[int] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., newest_protocol: _Optional[int] = ..., memory_limit_id: _Optional[str] = ...) -> None: ...

class Tbe(_message.Message):
    __slots__ = ("name", "tables", "partial")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    name: str
    tables: _containers.RepeatedCompositeFieldContainer[Table]
    partial: bool
    def __init__(self, name: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., partial: bool = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ("name", "row_bytes", "fixed_bytes", "trigger_count", "keep_count", "counts_per_rank", "not_evictable", "placement", "spill_of", "disk_row_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    FIXED_BYTES_FIELD_NUMBER: _ClassVar[int]
    TRIGGER_COUNT_FIELD_NUMBER: _ClassVar[int]
    KEEP_COUNT_FIELD_NUMBER: _ClassVar[int]
    COUNTS_PER_RANK_FIELD_NUMBER: _ClassVar[int]
    NOT_EVICTABLE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    SPILL_OF_FIELD_NUMBER: _ClassVar[int]
    DISK_ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    row_bytes: int
    fixed_bytes: int
    trigger_count: int
    keep_count: int
    counts_per_rank: bool
    not_evictable: bool
    placement: Placement
    spill_of: str
    disk_row_bytes: int
    def __init__(self, name: _Optional[str] = ..., row_bytes: _Optional[int] = ..., fixed_bytes: _Optional[int] = ..., trigger_count: _Optional[int] = ..., keep_count: _Optional[int] = ..., counts_per_rank: bool = ..., not_evictable: bool = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., spill_of: _Optional[str] = ..., disk_row_bytes: _Optional[int] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("shard", "shards", "block", "blocks", "replica", "replicas")
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    shard: int
    shards: int
    block: int
    blocks: int
    replica: int
    replicas: int
    def __init__(self, shard: _Optional[int] = ..., shards: _Optional[int] = ..., block: _Optional[int] = ..., blocks: _Optional[int] = ..., replica: _Optional[int] = ..., replicas: _Optional[int] = ...) -> None: ...

class Footprint(_message.Message):
    __slots__ = ("ddr", "hbm", "hbm_total_bytes")
    DDR_FIELD_NUMBER: _ClassVar[int]
    HBM_FIELD_NUMBER: _ClassVar[int]
    HBM_TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    ddr: TierUse
    hbm: TierUse
    hbm_total_bytes: int
    def __init__(self, ddr: _Optional[_Union[TierUse, _Mapping]] = ..., hbm: _Optional[_Union[TierUse, _Mapping]] = ..., hbm_total_bytes: _Optional[int] = ...) -> None: ...

class TierUse(_message.Message):
    __slots__ = ("static_bytes", "dense_bytes", "kjt_bytes")
    STATIC_BYTES_FIELD_NUMBER: _ClassVar[int]
    DENSE_BYTES_FIELD_NUMBER: _ClassVar[int]
    KJT_BYTES_FIELD_NUMBER: _ClassVar[int]
    static_bytes: int
    dense_bytes: int
    kjt_bytes: int
    def __init__(self, static_bytes: _Optional[int] = ..., dense_bytes: _Optional[int] = ..., kjt_bytes: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("step", "ids", "evictions", "grant_serial", "allowance_bytes", "demand_bytes", "needs_bytes", "host_memory", "stats", "goodbye", "dropped_statistics", "disk")
    STEP_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    GRANT_SERIAL_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEMAND_BYTES_FIELD_NUMBER: _ClassVar[int]
    NEEDS_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_MEMORY_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    GOODBYE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_STATISTICS_FIELD_NUMBER: _ClassVar[int]
    DISK_FIELD_NUMBER: _ClassVar[int]
    step: int
    ids: _containers.RepeatedScalarFieldContainer[int]
    evictions: _containers.RepeatedCompositeFieldContainer[Eviction]
    grant_serial: int
    allowance_bytes: int
    demand_bytes: int
    needs_bytes: int
    host_memory: HostMemory
    stats: _containers.RepeatedCompositeFieldContainer[TableStats]
    goodbye: bool
    dropped_statistics: int
    disk: DiskStats
    def __init__(self, step: _Optional[int] = ..., ids: _Optional[_Iterable[int]] = ..., evictions: _Optional[_Iterable[_Union[Eviction, _Mapping]]] = ..., grant_serial: _Optional[int] = ..., allowance_bytes: _Optional[int] = ..., demand_bytes: _Optional[int] = ..., needs_bytes: _Optional[int] = ..., host_memory: _Optional[_Union[HostMemory, _Mapping]] = ..., stats: _Optional[_Iterable[_Union[TableStats, _Mapping]]] = ..., goodbye: bool = ..., dropped_statistics: _Optional[int] = ..., disk: _Optional[_Union[DiskStats, _Mapping]] = ...) -> None: ...

class DiskStats(_message.Message):
    __slots__ = ("tables", "wait_microseconds", "written_bytes", "file_bytes", "trouble")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WAIT_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    FILE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[SpillStats]
    wait_microseconds: int
    written_bytes: int
    file_bytes: int
    trouble: str
    def __init__(self, tables: _Optional[_Iterable[_Union[SpillStats, _Mapping]]] = ..., wait_microseconds: _Optional[int] = ..., written_bytes: _Optional[int] = ..., file_bytes: _Optional[int] = ..., trouble: _Optional[str] = ...) -> None: ...

class SpillStats(_message.Message):
    __slots__ = ("table", "spilled", "restored", "dropped", "damaged")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    SPILLED_FIELD_NUMBER: _ClassVar[int]
    RESTORED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_FIELD_NUMBER: _ClassVar[int]
    table: int
    spilled: int
    restored: int
    dropped: int
    damaged: int
    def __init__(self, table: _Optional[int] = ..., spilled: _Optional[int] = ..., restored: _Optional[int] = ..., dropped: _Optional[int] = ..., damaged: _Optional[int] = ...) -> None: ...

class Eviction(_message.Message):
    __slots__ = ("command_id", "tables", "freed_ids", "left_ids", "error", "declined")
    COMMAND_ID_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    FREED_IDS_FIELD_NUMBER: _ClassVar[int]
    LEFT_IDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DECLINED_FIELD_NUMBER: _ClassVar[int]
    command_id: int
    tables: _containers.RepeatedScalarFieldContainer[int]
    freed_ids: _containers.RepeatedScalarFieldContainer[int]
    left_ids: _containers.RepeatedScalarFieldContainer[int]
    error: str
    declined: bool
    def __init__(self, command_id: _Optional[int] = ..., tables: _Optional[_Iterable[int]] = ..., freed_ids: _Optional[_Iterable[int]] = ..., left_ids: _Optional[_Iterable[int]] = ..., error: _Optional[str] = ..., declined: bool = ...) -> None: ...

class HostMemory(_message.Message):
    __slots__ = ("total_bytes", "free_bytes", "copy_bytes")
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    COPY_BYTES_FIELD_NUMBER: _ClassVar[int]
    total_bytes: int
    free_bytes: int
    copy_bytes: int
    def __init__(self, total_bytes: _Optional[int] = ..., free_bytes: _Optional[int] = ..., copy_bytes: _Optional[int] = ...) -> None: ...

class TableStats(_message.Message):
    __slots__ = ("table", "lookups", "misses", "turned_away", "returns", "age_buckets", "age_sum", "miss_curve", "scores", "non_finite")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    TURNED_AWAY_FIELD_NUMBER: _ClassVar[int]
    RETURNS_FIELD_NUMBER: _ClassVar[int]
    AGE_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    AGE_SUM_FIELD_NUMBER: _ClassVar[int]
    MISS_CURVE_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    NON_FINITE_FIELD_NUMBER: _ClassVar[int]
    table: int
    lookups: int
    misses: int
    turned_away: int
    returns: int
    age_buckets: _containers.RepeatedScalarFieldContainer[int]
    age_sum: int
    miss_curve: MissCurve
    scores: _containers.RepeatedScalarFieldContainer[float]
    non_finite: int
    def __init__(self, table: _Optional[int] = ..., lookups: _Optional[int] = ..., misses: _Optional[int] = ..., turned_away: _Optional[int] = ..., returns: _Optional[int] = ..., age_buckets: _Optional[_Iterable[int]] = ..., age_sum: _Optional[int] = ..., miss_curve: _Optional[_Union[MissCurve, _Mapping]] = ..., scores: _Optional[_Iterable[float]] = ..., non_finite: _Optional[int] = ...) -> None: ...

class MissCurve(_message.Message):
    __slots__ = ("steps", "rows", "hits", "cost")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    steps: int
    rows: _containers.RepeatedScalarFieldContainer[float]
    hits: _containers.RepeatedScalarFieldContainer[float]
    cost: MissCost
    def __init__(self, steps: _Optional[int] = ..., rows: _Optional[_Iterable[float]] = ..., hits: _Optional[_Iterable[float]] = ..., cost: _Optional[_Union[MissCost, _Mapping]] = ...) -> None: ...

class MissCost(_message.Message):
    __slots__ = ("samples", "first_order", "second_order")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FIRST_ORDER_FIELD_NUMBER: _ClassVar[int]
    SECOND_ORDER_FIELD_NUMBER: _ClassVar[int]
    samples: int
    first_order: float
    second_order: float
    def __init__(self, samples: _Optional[int] = ..., first_order: _Optional[float] = ..., second_order: _Optional[float] = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("serial", "allowance_bytes", "refused", "unlimited", "firm", "part_ids", "halt", "binding")
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_BYTES_FIELD_NUMBER: _ClassVar[int]
    REFUSED_FIELD_NUMBER: _ClassVar[int]
    UNLIMITED_FIELD_NUMBER: _ClassVar[int]
    FIRM_FIELD_NUMBER: _ClassVar[int]
    PART_IDS_FIELD_NUMBER: _ClassVar[int]
    HALT_FIELD_NUMBER: _ClassVar[int]
    BINDING_FIELD_NUMBER: _ClassVar[int]
    serial: int
    allowance_bytes: int
    refused: bool
    unlimited: bool
    firm: bool
    part_ids: _containers.RepeatedScalarFieldContainer[int]
    halt: str
    binding: bool
    def __init__(self, serial: _Optional[int] = ..., allowance_bytes: _Optional[int] = ..., refused: bool = ..., unlimited: bool = ..., firm: bool = ..., part_ids: _Optional[_Iterable[int]] = ..., halt: _Optional[str] = ..., binding: bool = ...) -> None: ...

class Pace(_message.Message):
    __slots__ = ("report_after_ids", "min_interval_ms", "heartbeat_ms", "stats_interval_ms", "every_steps", "wants_scores", "stats_after_eviction", "stats_every_steps", "min_stats_interval_ms", "tight", "for_loss")
    REPORT_AFTER_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_INTERVAL_MS_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_MS_FIELD_NUMBER: _ClassVar[int]
    STATS_INTERVAL_MS_FIELD_NUMBER: _ClassVar[int]
    EVERY_STEPS_FIELD_NUMBER: _ClassVar[int]
    WANTS_SCORES_FIELD_NUMBER: _ClassVar[int]
    STATS_AFTER_EVICTION_FIELD_NUMBER: _ClassVar[int]
    STATS_EVERY_STEPS_FIELD_NUMBER: _ClassVar[int]
    MIN_STATS_INTERVAL_MS_FIELD_NUMBER: _ClassVar[int]
    TIGHT_FIELD_NUMBER: _ClassVar[int]
    FOR_LOSS_FIELD_NUMBER: _ClassVar[int]
    report_after_ids: int
    min_interval_ms: int
    heartbeat_ms: int
    stats_interval_ms: int
    every_steps: int
    wants_scores: bool
    stats_after_eviction: bool
    stats_every_steps: int
    min_stats_interval_ms: int
    tight: bool
    for_loss: bool
    def __init__(self, report_after_ids: _Optional[int] = ..., min_interval_ms: _Optional[int] = ..., heartbeat_ms: _Optional[int] = ..., stats_interval_ms: _Optional[int] = ..., every_steps: _Optional[int] = ..., wants_scores: bool = ..., stats_after_eviction: bool = ..., stats_every_steps: _Optional[int] = ..., min_stats_interval_ms: _Optional[int] = ..., tight: bool = ..., for_loss: bool = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("id", "tables", "keep_ids", "while_free_below")
    ID_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    KEEP_IDS_FIELD_NUMBER: _ClassVar[int]
    WHILE_FREE_BELOW_FIELD_NUMBER: _ClassVar[int]
    id: int
    tables: _containers.RepeatedScalarFieldContainer[int]
    keep_ids: _containers.RepeatedScalarFieldContainer[int]
    while_free_below: int
    def __init__(self, id: _Optional[int] = ..., tables: _Optional[_Iterable[int]] = ..., keep_ids: _Optional[_Iterable[int]] = ..., while_free_below: _Optional[int] = ...) -> None: ...
