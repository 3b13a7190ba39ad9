# promtool test rules deploy/prometheus/alerts_test.yml
# Samples are a minute apart. Each test has a series that fires, and near misses that must stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a coordinator that stays down, but not a restart or another program
    interval: 1m
    input_series:
      - {series: 'up{app="evictd", job="ads"}', values: 1 0x10}
      - {series: 'up{app="evictd", job="restarted"}', values: 1 1 1 0 1x7}
      - {series: 'up{job="node"}', values: 0x10}
    alert_rule_test:
      - {alertname: EvictdCoordinatorDown, eval_time: 2m}
      - alertname: EvictdCoordinatorDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, app: evictd, job: ads}
            exp_annotations:
              summary: The coordinator of ads does not answer. Workers keep their last allowances.
              runbook: docs/runbook.md#evictdcoordinatordown

  - name: a daemon that nobody reaches, but not a slow start
    interval: 1m
    input_series:
      - {series: 'evictd_reached{job="ads"}', values: 0x15}
      - {series: 'evictd_reached{job="slow"}', values: 0x8 1x7}
    alert_rule_test:
      - {alertname: EvictdNeverReached, eval_time: 9m}
      - alertname: EvictdNeverReached
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads}
            exp_annotations:
              summary: No worker has been let in by the coordinator of ads. If the job is training, it has no budget.
              runbook: docs/runbook.md#evictdneverreached

  - name: a wrong token until it is mended, but not a restarted rank's wait or failed handshakes
    interval: 1m
    input_series:
      - {series: 'evictd_refused_streams_total{job="ads", code="UNAUTHENTICATED"}', values: 1+80x6 481x8}
      - {series: 'evictd_refused_streams_total{job="restarted", code="ALREADY_EXISTS"}', values: 1 1 1 1 9x10}
      - {series: 'evictd_refused_streams_total{job="tls", code="UNAVAILABLE"}', values: 1+80x14}
    alert_rule_test:
      - {alertname: EvictdWorkersRefused, eval_time: 3m}
      - alertname: EvictdWorkersRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: ads, code: UNAUTHENTICATED}
            exp_annotations:
              summary: The coordinator of ads keeps refusing workers with UNAUTHENTICATED. `evictd status` says why.
              runbook: docs/runbook.md#evictdworkersrefused
      - {alertname: EvictdWorkersRefused, eval_time: 10m}

  - name: failed handshakes while all ranks or some are absent, but not checks of a whole job's port
    interval: 1m
    input_series:
      - {series: 'evictd_refused_streams_total{job="ads", code="UNAVAILABLE"}', values: 1+80x10}
      - {series: 'evictd_workers{job="ads", state="live"}', values: 0x10}
      - {series: 'evictd_refused_streams_total{job="partial", code="UNAVAILABLE"}', values: 1+80x10}
      - {series: 'evictd_workers{job="partial", state="live"}', values: 7x10}
      - {series: 'evictd_workers{job="partial", state="missing"}', values: 1x10}
      - {series: 'evictd_refused_streams_total{job="checked", code="UNAVAILABLE"}', values: 1+6x10}
      - {series: 'evictd_workers{job="checked", state="live"}', values: 8x10}
      - {series: 'evictd_workers{job="checked", state="missing"}', values: 0x10}
    alert_rule_test:
      - {alertname: EvictdHandshakesFail, eval_time: 3m}
      - alertname: EvictdHandshakesFail
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: ads, code: UNAVAILABLE}
            exp_annotations:
              summary: Connections to the coordinator of ads keep ending before a call, and ranks are absent. Check TLS.
              runbook: docs/runbook.md#evictdhandshakesfail
          - exp_labels: {severity: critical, job: partial, code: UNAVAILABLE}
            exp_annotations:
              summary: Connections to the coordinator of partial keep ending before a call, and ranks are absent. Check TLS.
              runbook: docs/runbook.md#evictdhandshakesfail

  - name: silent ranks, but not a reconnect or ranks that said goodbye
    interval: 1m
    input_series:
      - {series: 'evictd_workers{job="ads", state="silent"}', values: 0 2x4 0x5}
      - {series: 'evictd_workers{job="reconnected", state="silent"}', values: 0 0 1 1 0x6}
      - {series: 'evictd_workers{job="done", state="left"}', values: 8x10}
    alert_rule_test:
      - {alertname: EvictdWorkerSilent, eval_time: 2m}
      - alertname: EvictdWorkerSilent
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, state: silent}
            exp_annotations:
              summary: 2 of the ranks of ads stopped reporting, and still hold their allowances.
              runbook: docs/runbook.md#evictdworkersilent
      - {alertname: EvictdWorkerSilent, eval_time: 6m}

  - name: ranks that never come, but not a slow start
    interval: 1m
    input_series:
      - {series: 'evictd_workers{job="ads", state="missing"}', values: 7 1x15}
      - {series: 'evictd_workers{job="slow", state="missing"}', values: 7x8 0x7}
    alert_rule_test:
      - {alertname: EvictdWorkerMissing, eval_time: 8m}
      - alertname: EvictdWorkerMissing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, state: missing}
            exp_annotations:
              summary: 1 of the ranks of ads never connected, so the ceiling does not bind them.
              runbook: docs/runbook.md#evictdworkermissing

  - name: over the target for long, but not a sawtooth, an observer or a target that is not known yet
    interval: 1m
    input_series:
      - {series: 'evictd_used_bytes{job="ads"}', values: 108x20}
      - {series: 'evictd_memory_target_bytes{job="ads"}', values: 100x20}
      - {series: 'evictd_observing{job="ads"}', values: 0x20}
      - {series: 'evictd_used_bytes{job="sawtooth"}', values: 101x7 90 101x11}
      - {series: 'evictd_memory_target_bytes{job="sawtooth"}', values: 100x20}
      - {series: 'evictd_used_bytes{job="observer"}', values: 300x20}
      - {series: 'evictd_memory_target_bytes{job="observer"}', values: 100x20}
      - {series: 'evictd_observing{job="observer"}', values: 1x20}
      - {series: 'evictd_used_bytes{job="auto"}', values: 5x20}
      - {series: 'evictd_memory_target_bytes{job="auto"}', values: 0x20}
    alert_rule_test:
      - {alertname: EvictdOverTarget, eval_time: 14m}
      - alertname: EvictdOverTarget
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads}
            exp_annotations:
              summary: The tables of ads stay at 108% of the target.
              runbook: docs/runbook.md#evictdovertarget

  - name: settings that are held back until they are mended, but not an observer's
    interval: 1m
    input_series:
      - {series: 'evictd_held_back{job="ads"}', values: 0 1x3 0x3}
      - {series: 'evictd_observing{job="ads"}', values: 0x8}
      - {series: 'evictd_held_back{job="observer"}', values: 1x8}
      - {series: 'evictd_observing{job="observer"}', values: 1x8}
    alert_rule_test:
      - {alertname: EvictdSettingsHeldBack, eval_time: 1m}
      - alertname: EvictdSettingsHeldBack
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: ads}
            exp_annotations:
              summary: The settings of ads would wipe its tables, and are held back. Memory cannot grow.
              runbook: docs/runbook.md#evictdsettingsheldback
      - {alertname: EvictdSettingsHeldBack, eval_time: 6m}

  - name: an exhausted target, but not an observer's
    interval: 1m
    input_series:
      - {series: 'evictd_target_exhausted{job="ads"}', values: 0 1x5}
      - {series: 'evictd_observing{job="ads"}', values: 0x6}
      - {series: 'evictd_target_exhausted{job="observer"}', values: 1x6}
      - {series: 'evictd_observing{job="observer"}', values: 1x6}
    alert_rule_test:
      - {alertname: EvictdTargetExhausted, eval_time: 1m}
      - alertname: EvictdTargetExhausted
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: ads}
            exp_annotations:
              summary: Tables that are not evictable, or the index of spilled rows, fill the target of ads. Memory cannot grow.
              runbook: docs/runbook.md#evictdtargetexhausted

  - name: a table at its floor, but not for a moment or in an observer
    interval: 1m
    input_series:
      - {series: 'evictd_table_at_floor{job="ads", tbe="sparse", table="user", cause="fixed_bytes"}', values: 1x10}
      - {series: 'evictd_table_at_floor{job="ads", tbe="sparse", table="user", cause="unevictable_tables"}', values: 0x10}
      - {series: 'evictd_table_at_floor{job="ads", tbe="sparse", table="item", cause="fixed_bytes"}', values: 0x3 1 1 0x4}
      - {series: 'evictd_observing{job="ads"}', values: 0x10}
      - {series: 'evictd_table_at_floor{job="observer", tbe="sparse", table="user", cause="fixed_bytes"}', values: 1x10}
      - {series: 'evictd_observing{job="observer"}', values: 1x10}
    alert_rule_test:
      - {alertname: EvictdTableAtFloor, eval_time: 4m}
      - alertname: EvictdTableAtFloor
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, tbe: sparse, table: user, cause: fixed_bytes}
            exp_annotations:
              summary: Table user of ads is down to its floor, because of fixed_bytes.
              runbook: docs/runbook.md#evictdtableatfloor

  - name: evictions that keep falling short at the slowest retry, but not a single one
    interval: 1m
    input_series:
      - {series: 'evictd_short_evictions_total{job="ads", tbe="sparse", table="user"}', values: 0+1x10 10x10}
      - {series: 'evictd_short_evictions_total{job="ads", tbe="sparse", table="item"}', values: 0 0 1x18}
    alert_rule_test:
      - {alertname: EvictdEvictionFreesNothing, eval_time: 4m}
      - alertname: EvictdEvictionFreesNothing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, tbe: sparse, table: user}
            exp_annotations:
              summary: Table user of ads keeps rows that it was told to evict.
              runbook: docs/runbook.md#evictdevictionfreesnothing
      - {alertname: EvictdEvictionFreesNothing, eval_time: 15m}

  - name: returns that are most evictions or many lookups, but not a few, a trickle, or old evictions'
    interval: 1m
    input_series:
      - {series: 'evictd_evicted_ids_total{job="ads", table="user", reason="memory"}', values: 0+600x40}
      - {series: 'evictd_evicted_ids_total{job="ads", table="user", reason="local"}', values: 0+400x40}
      - {series: 'evictd_returned_ids_total{job="ads", table="user"}', values: 0+800x40}
      - {series: 'evictd_lookups_total{job="ads", table="user"}', values: 0+10000x40}
      - {series: 'evictd_evicted_ids_total{job="ads", table="tiny", reason="memory"}', values: 0+8000x40}
      - {series: 'evictd_returned_ids_total{job="ads", table="tiny"}', values: 0+2000x40}
      - {series: 'evictd_lookups_total{job="ads", table="tiny"}', values: 0+10000x40}
      - {series: 'evictd_evicted_ids_total{job="ads", table="few", reason="memory"}', values: 0+1000x40}
      - {series: 'evictd_returned_ids_total{job="ads", table="few"}', values: 0+400x40}
      - {series: 'evictd_lookups_total{job="ads", table="few"}', values: 0+10000x40}
      - {series: 'evictd_evicted_ids_total{job="ads", table="trickle", reason="memory"}', values: 0+10x40}
      - {series: 'evictd_returned_ids_total{job="ads", table="trickle"}', values: 0+9x40}
      - {series: 'evictd_lookups_total{job="ads", table="trickle"}', values: 0+10000x40}
      - {series: 'evictd_evicted_ids_total{job="ads", table="mended", reason="memory"}', values: 90000x40}
      - {series: 'evictd_returned_ids_total{job="ads", table="mended"}', values: 0+2000x40}
      - {series: 'evictd_lookups_total{job="ads", table="mended"}', values: 0+10000x40}
    alert_rule_test:
      - {alertname: EvictdThrashing, eval_time: 14m}
      - alertname: EvictdThrashing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, table: user}
            exp_annotations:
              summary: At least 80% of the IDs evicted from table user of ads come back.
              runbook: docs/runbook.md#evictdthrashing
          - exp_labels: {severity: warning, job: ads, table: tiny}
            exp_annotations:
              summary: At least 25% of the IDs evicted from table tiny of ads come back.
              runbook: docs/runbook.md#evictdthrashing

  - name: IDs turned away for long, also beside a far busier table, but not a burst, a few, or an idle job
    interval: 1m
    input_series:
      - {series: 'evictd_turned_away_ids_total{job="ads", tbe="sparse", table="user"}', values: 0+400x20}
      - {series: 'evictd_misses_total{job="ads", tbe="sparse", table="user"}', values: 0+1000x20}
      - {series: 'evictd_turned_away_ids_total{job="ads", tbe="crosses", table="pair"}', values: 0x20}
      - {series: 'evictd_misses_total{job="ads", tbe="crosses", table="pair"}', values: 0+100000x20}
      - {series: 'evictd_turned_away_ids_total{job="burst", table="user"}', values: 0x9 900x10}
      - {series: 'evictd_misses_total{job="burst", table="user"}', values: 0+1000x20}
      - {series: 'evictd_turned_away_ids_total{job="few", table="user"}', values: 0+40x20}
      - {series: 'evictd_misses_total{job="few", table="user"}', values: 0+1000x20}
      - {series: 'evictd_turned_away_ids_total{job="idle", table="user"}', values: 500x20}
      - {series: 'evictd_misses_total{job="idle", table="user"}', values: 1000x20}
    alert_rule_test:
      - {alertname: EvictdIdsTurnedAway, eval_time: 9m}
      - alertname: EvictdIdsTurnedAway
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, tbe: sparse, table: user}
            exp_annotations:
              summary: In table user of ads, 40% of misses get no row.
              runbook: docs/runbook.md#evictdidsturnedaway

  - name: a host that is full by either measure, once if by both, but not one with room
    interval: 1m
    input_series:
      - {series: 'evictd_host_memory_bytes{job="ads", host="full", tier="ddr", use="dynamic"}', values: 80x10}
      - {series: 'evictd_host_memory_bytes{job="ads", host="full", tier="ddr", use="dense"}', values: 16x10}
      - {series: 'evictd_host_usable_bytes{job="ads", host="full", tier="ddr"}', values: 100x10}
      - {series: 'evictd_host_free_bytes{job="ads", host="full"}', values: 7x10}
      - {series: 'evictd_host_memory_bytes{job="ads", host="crowded", tier="ddr", use="dynamic"}', values: 10x10}
      - {series: 'evictd_host_usable_bytes{job="ads", host="crowded", tier="ddr"}', values: 100x10}
      - {series: 'evictd_host_free_bytes{job="ads", host="crowded"}', values: 7x10}
      - {series: 'evictd_host_memory_bytes{job="ads", host="gpu", tier="hbm", use="static"}', values: 99x10}
      - {series: 'evictd_host_usable_bytes{job="ads", host="gpu", tier="hbm"}', values: 100x10}
      - {series: 'evictd_host_memory_bytes{job="ads", host="gpu", tier="ddr", use="dynamic"}', values: 94x10}
      - {series: 'evictd_host_usable_bytes{job="ads", host="gpu", tier="ddr"}', values: 100x10}
      - {series: 'evictd_host_free_bytes{job="ads", host="gpu"}', values: 9x10}
    alert_rule_test:
      - {alertname: EvictdHostNearLimit, eval_time: 4m}
      - alertname: EvictdHostNearLimit
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: ads, host: full, tier: ddr}
            exp_annotations:
              summary: Host full of ads is nearly out of DDR.
              runbook: docs/runbook.md#evictdhostnearlimit
          - exp_labels: {severity: critical, job: ads, host: crowded, tier: ddr}
            exp_annotations:
              summary: Host crowded of ads is nearly out of DDR.
              runbook: docs/runbook.md#evictdhostnearlimit
          - exp_labels: {severity: critical, job: ads, host: gpu, tier: hbm}
            exp_annotations:
              summary: Host gpu of ads is nearly out of HBM.
              runbook: docs/runbook.md#evictdhostnearlimit

  - name: pressure that no cut can cure, on a listed host or another, but not a cut under way
    interval: 1m
    input_series:
      - {series: 'evictd_host_pressure{job="ads", host="crowded", state="incurable"}', values: 0 1x5}
      - {series: 'evictd_host_pressure{job="ads", host="cut", state="incurable"}', values: 0x6}
      - {series: 'evictd_host_pressure{job="ads", host="cut", state="cutting"}', values: 1x6}
      - {series: 'evictd_hosts_under_pressure{job="ads", state="incurable"}', values: 0 1x5}
      - {series: 'evictd_hosts_under_pressure{job="ads", state="cutting"}', values: 1x6}
      - {series: 'evictd_hosts_under_pressure{job="huge", state="incurable"}', values: 0 1x5}
    alert_rule_test:
      - {alertname: EvictdHostPressureIncurable, eval_time: 1m}
      - alertname: EvictdHostPressureIncurable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: ads, host: crowded, state: incurable}
            exp_annotations:
              summary: Host crowded of ads is short of more memory than eviction may free. Its tables have stopped growing.
              runbook: docs/runbook.md#evictdhostpressureincurable
          - exp_labels: {severity: critical, job: huge, state: incurable}
            exp_annotations:
              summary: A host of huge is short of more memory than eviction may free. Its tables have stopped growing.
              runbook: docs/runbook.md#evictdhostpressureincurable

  - name: rows lost to a disk, but not to its target, to an operator or from a table that does not spill
    interval: 1m
    input_series:
      - {series: 'evictd_dropped_ids_total{job="ads", table="user", cause="disk_fault"}', values: 0 0 0 500x20}
      - {series: 'evictd_dropped_ids_total{job="ads", table="item", cause="damage"}', values: 0 0 0 1x20}
      - {series: 'evictd_dropped_ids_total{job="ads", table="item", cause="disk_target"}', values: 0+900x23}
      - {series: 'evictd_dropped_ids_total{job="ads", table="item", cause="manual"}', values: 0+900x23}
      - {series: 'evictd_dropped_ids_total{job="ads", table="shop", cause="eviction"}', values: 0+900x23}
    alert_rule_test:
      - {alertname: EvictdDiskLosesRows, eval_time: 2m}
      - alertname: EvictdDiskLosesRows
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, table: user, cause: disk_fault}
            exp_annotations:
              summary: Table user of ads lost rows that should be on disk, to disk_fault.
              runbook: docs/runbook.md#evictddisklosesrows
          - exp_labels: {severity: warning, job: ads, table: item, cause: damage}
            exp_annotations:
              summary: Table item of ads lost rows that should be on disk, to damage.
              runbook: docs/runbook.md#evictddisklosesrows
      - {alertname: EvictdDiskLosesRows, eval_time: 15m}

  - name: disks that stay in trouble, but not a moment's
    interval: 1m
    input_series:
      - {series: 'evictd_disks_in_trouble{job="ads"}', values: 0 2x10}
      - {series: 'evictd_disks_in_trouble{job="brief"}', values: 0 0 1 1 0x7}
    alert_rule_test:
      - {alertname: EvictdDiskFailing, eval_time: 2m}
      - alertname: EvictdDiskFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: ads}
            exp_annotations:
              summary: 2 of the ranks of ads cannot spill, and drop the rows that they evict.
              runbook: docs/runbook.md#evictddiskfailing

  - name: one rank or unlisted ones that mostly wait, but not many that wait a little or a cold start
    interval: 1m
    input_series:
      - {series: 'evictd_worker_disk_wait_seconds_total{job="ads", rank="0"}', values: 0+1x20}
      - {series: 'evictd_worker_disk_wait_seconds_total{job="ads", rank="1"}', values: 0+48x20}
      - {series: 'evictd_disk_wait_seconds_total{job="large"}', values: 0+36000x20}
      - {series: 'evictd_workers{job="large", state="live"}', values: 1000x20}
      - {series: 'evictd_worker_disk_wait_seconds_total{job="busy", rank="0"}', values: 0+24x20}
      - {series: 'evictd_disk_wait_seconds_total{job="busy"}', values: 0+192x20}
      - {series: 'evictd_workers{job="busy", state="live"}', values: 8x20}
      - {series: 'evictd_worker_disk_wait_seconds_total{job="cold", rank="0"}', values: 0+55x5 276+1x14}
    alert_rule_test:
      - {alertname: EvictdStepsWaitForDisk, eval_time: 10m}
      - alertname: EvictdStepsWaitForDisk
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads}
            exp_annotations:
              summary: A rank of ads waits for its disk 80% of the time.
              runbook: docs/runbook.md#evictdstepswaitfordisk
          - exp_labels: {severity: warning, job: large}
            exp_annotations:
              summary: A rank of large waits for its disk 60% of the time.
              runbook: docs/runbook.md#evictdstepswaitfordisk

  - name: a disk target that is held back, until it is mended
    interval: 1m
    input_series:
      - {series: 'evictd_disk_held_back{job="ads"}', values: 0 1x3 0x4}
    alert_rule_test:
      - {alertname: EvictdDiskTargetHeldBack, eval_time: 1m}
      - alertname: EvictdDiskTargetHeldBack
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads}
            exp_annotations:
              summary: The disk_target of ads would wipe its spilled rows, and is held back. They grow without a budget.
              runbook: docs/runbook.md#evictddisktargetheldback
      - {alertname: EvictdDiskTargetHeldBack, eval_time: 5m}

  - name: statistics that keep being dropped, but not a few
    interval: 1m
    input_series:
      - {series: 'evictd_dropped_statistics_total{job="ads"}', values: 0+1x40}
      - {series: 'evictd_dropped_statistics_total{job="once"}', values: 0x24 3x15}
    alert_rule_test:
      - {alertname: EvictdStatisticsDropped, eval_time: 29m}
      - alertname: EvictdStatisticsDropped
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads}
            exp_annotations:
              summary: Statistics of ads keep being dropped because they make no sense. The budget still holds.
              runbook: docs/runbook.md#evictdstatisticsdropped

  - name: a refused config, until it is mended
    interval: 1m
    input_series:
      - {series: 'evictd_config_reload_successful{job="ads"}', values: 1 0x4 1x4}
    alert_rule_test:
      - {alertname: EvictdConfigReloadFailed, eval_time: 2m}
      - alertname: EvictdConfigReloadFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads}
            exp_annotations:
              summary: The coordinator of ads refused its new config or credentials, and runs on the old ones.
              runbook: docs/runbook.md#evictdconfigreloadfailed
      - {alertname: EvictdConfigReloadFailed, eval_time: 6m}

  - name: a certificate in its last week, until it is replaced
    interval: 1m
    input_series:
      - {series: 'evictd_certificate_expiry_timestamp_seconds{job="ads"}', values: 500000x12 9000000x5}
      - {series: 'evictd_certificate_expiry_timestamp_seconds{job="fresh"}', values: 700000x18}
    alert_rule_test:
      - {alertname: EvictdCertificateExpiring, eval_time: 9m}
      - alertname: EvictdCertificateExpiring
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, job: ads}
            exp_annotations:
              summary: A certificate of the coordinator of ads expires within a week, or has expired.
              runbook: docs/runbook.md#evictdcertificateexpiring
      - {alertname: EvictdCertificateExpiring, eval_time: 14m}

  - name: an override that stays for a day, but not one that is cleared
    interval: 4m
    input_series:
      - {series: 'evictd_override_active{job="ads", setting="paused"}', values: 1x361}
      - {series: 'evictd_override_active{job="ads", setting="memory_target"}', values: 1x300 0x60}
    alert_rule_test:
      - {alertname: EvictdOverrideForgotten, eval_time: 23h}
      - alertname: EvictdOverrideForgotten
        eval_time: 24h
        exp_alerts:
          - exp_labels: {severity: warning, job: ads, setting: paused}
            exp_annotations:
              summary: The override paused of ads has outranked the config for a day.
              runbook: docs/runbook.md#evictdoverrideforgotten
