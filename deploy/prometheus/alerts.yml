# Each alert has an entry under its name in docs/runbook.md, and a test in alerts_test.yml.
groups:
  - name: evictd
    rules:
      - alert: EvictdCoordinatorDown
        expr: up{app="evictd"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The coordinator of {{ $labels.job }} does not answer. Workers keep their last allowances."
          runbook: docs/runbook.md#evictdcoordinatordown

      - alert: EvictdNeverReached
        expr: evictd_reached == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No worker has been let in by the coordinator of {{ $labels.job }}. If the job is training, it has no budget."
          runbook: docs/runbook.md#evictdneverreached

      # A refused worker calls every second. The wait is longer than the window, so one refusal fires nothing.
      - alert: EvictdWorkersRefused
        expr: increase(evictd_refused_streams_total{code!="UNAVAILABLE"}[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator of {{ $labels.job }} keeps refusing workers with {{ $labels.code }}. `evictd status` says why."
          runbook: docs/runbook.md#evictdworkersrefused

      # A check of the port looks the same to the daemon, so it does not count while every rank is there.
      - alert: EvictdHandshakesFail
        expr: |
          increase(evictd_refused_streams_total{code="UNAVAILABLE"}[2m]) > 0
          and ignoring (code, state) (evictd_workers{state="live"} == 0 or evictd_workers{state=~"silent|missing"} > 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Connections to the coordinator of {{ $labels.job }} keep ending before a call, and ranks are absent. Check TLS."
          runbook: docs/runbook.md#evictdhandshakesfail

      # For certificates that are renewed later than a week before their end, shorten this.
      - alert: EvictdCertificateExpiring
        expr: evictd_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A certificate of the coordinator of {{ $labels.job }} expires within a week, or has expired."
          runbook: docs/runbook.md#evictdcertificateexpiring

      - alert: EvictdWorkerSilent
        expr: evictd_workers{state="silent"} > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the ranks of {{ $labels.job }} stopped reporting, and still hold their allowances."
          runbook: docs/runbook.md#evictdworkersilent

      - alert: EvictdWorkerMissing
        expr: evictd_workers{state="missing"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} of the ranks of {{ $labels.job }} never connected, so the ceiling does not bind them."
          runbook: docs/runbook.md#evictdworkermissing

      - alert: EvictdOverTarget
        expr: evictd_used_bytes / (evictd_memory_target_bytes > 0) > 1 unless evictd_observing == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The tables of {{ $labels.job }} stay at {{ $value | humanizePercentage }} of the target."
          runbook: docs/runbook.md#evictdovertarget

      - alert: EvictdSettingsHeldBack
        expr: evictd_held_back == 1 unless evictd_observing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The settings of {{ $labels.job }} would wipe its tables, and are held back. Memory cannot grow."
          runbook: docs/runbook.md#evictdsettingsheldback

      - alert: EvictdTargetExhausted
        expr: evictd_target_exhausted == 1 unless evictd_observing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Tables that are not evictable, or the index of spilled rows, fill the target of {{ $labels.job }}. Memory cannot grow."
          runbook: docs/runbook.md#evictdtargetexhausted

      - alert: EvictdTableAtFloor
        expr: evictd_table_at_floor == 1 unless ignoring (tbe, table, cause) evictd_observing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.job }} is down to its floor, because of {{ $labels.cause }}."
          runbook: docs/runbook.md#evictdtableatfloor

      # Retries back off to one a minute, so the window always holds one while the trouble lasts.
      - alert: EvictdEvictionFreesNothing
        expr: increase(evictd_short_evictions_total[3m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.job }} keeps rows that it was told to evict."
          runbook: docs/runbook.md#evictdevictionfreesnothing

      # Most evicted IDs come back, and often enough to matter. A table far too small forgets most of
      # them before they do, so it is enough that returns are a large part of its lookups.
      # A row that is restored from disk has lost nothing, and is no return.
      - alert: EvictdThrashing
        expr: |
          (
            rate(evictd_returned_ids_total[15m])
              / (sum without (reason) (rate(evictd_evicted_ids_total[15m])) > 0) > 0.5
            and rate(evictd_returned_ids_total[15m]) / rate(evictd_lookups_total[15m]) > 0.01
          ) or (
            rate(evictd_returned_ids_total[15m])
              / (sum without (reason) (rate(evictd_evicted_ids_total[15m])) > 0)
            and rate(evictd_returned_ids_total[15m]) / rate(evictd_lookups_total[15m]) > 0.1
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At least {{ $value | humanizePercentage }} of the IDs evicted from table {{ $labels.table }} of {{ $labels.job }} come back."
          runbook: docs/runbook.md#evictdthrashing

      # A few are normal while a worker waits for a larger allowance.
      - alert: EvictdIdsTurnedAway
        expr: rate(evictd_turned_away_ids_total[5m]) / rate(evictd_misses_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "In table {{ $labels.table }} of {{ $labels.job }}, {{ $value | humanizePercentage }} of misses get no row."
          runbook: docs/runbook.md#evictdidsturnedaway

      # By what the ranks account for, or by what the host has free, which other processes take from too.
      - alert: EvictdHostNearLimit
        expr: |
          sum without (use) (evictd_host_memory_bytes) / evictd_host_usable_bytes > 0.95
          or
          evictd_host_usable_bytes{tier="ddr"} * 0.08 > ignoring (tier) group_left evictd_host_free_bytes
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Host {{ $labels.host }} of {{ $labels.job }} is nearly out of {{ $labels.tier | toUpper }}."
          runbook: docs/runbook.md#evictdhostnearlimit

      # The second line is for a host that is not among the 64 with series of their own.
      - alert: EvictdHostPressureIncurable
        expr: |
          evictd_host_pressure{state="incurable"} == 1
          or ignoring (host) evictd_hosts_under_pressure{state="incurable"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ with $labels.host }}Host {{ . }}{{ else }}A host{{ end }} of {{ $labels.job }} is short of more memory than eviction may free. Its tables have stopped growing."
          runbook: docs/runbook.md#evictdhostpressureincurable

      # These rows are gone for good, so one is enough. What disk_target or an operator drops was meant.
      - alert: EvictdDiskLosesRows
        expr: increase(evictd_dropped_ids_total{cause=~"disk_fault|damage"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.job }} lost rows that should be on disk, to {{ $labels.cause }}."
          runbook: docs/runbook.md#evictddisklosesrows

      - alert: EvictdDiskFailing
        expr: evictd_disks_in_trouble > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} of the ranks of {{ $labels.job }} cannot spill, and drop the rows that they evict."
          runbook: docs/runbook.md#evictddiskfailing

      # One slow rank holds up a job that steps together. The second line is for ranks without series of their own.
      - alert: EvictdStepsWaitForDisk
        expr: |
          max without (rank) (rate(evictd_worker_disk_wait_seconds_total[5m])) > 0.5
          or
          rate(evictd_disk_wait_seconds_total[5m]) / ignoring (state) (evictd_workers{state="live"} > 0) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A rank of {{ $labels.job }} waits for its disk {{ $value | humanizePercentage }} of the time."
          runbook: docs/runbook.md#evictdstepswaitfordisk

      - alert: EvictdDiskTargetHeldBack
        expr: evictd_disk_held_back == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The disk_target of {{ $labels.job }} would wipe its spilled rows, and is held back. They grow without a budget."
          runbook: docs/runbook.md#evictddisktargetheldback

      - alert: EvictdStatisticsDropped
        expr: increase(evictd_dropped_statistics_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Statistics of {{ $labels.job }} keep being dropped because they make no sense. The budget still holds."
          runbook: docs/runbook.md#evictdstatisticsdropped

      - alert: EvictdConfigReloadFailed
        expr: evictd_config_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The coordinator of {{ $labels.job }} refused its new config or credentials, and runs on the old ones."
          runbook: docs/runbook.md#evictdconfigreloadfailed

      # An override outlasts restarts, and silently outranks whatever is put in the config later.
      - alert: EvictdOverrideForgotten
        expr: evictd_override_active == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "The override {{ $labels.setting }} of {{ $labels.job }} has outranked the config for a day."
          runbook: docs/runbook.md#evictdoverrideforgotten
