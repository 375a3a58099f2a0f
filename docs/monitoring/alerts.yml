# Prometheus alert rules for cachectl's metrics. See ../monitoring.md.
groups:
  - name: cachectl-exporters
    rules:
      # A process that is killed cannot set its own up to 0. One that you retire alerts for a day.
      - alert: CacheExporterGone
        expr: >
          max by (job) (last_over_time(cachectl_audit_up[1d])) unless max by (job) (cachectl_audit_up)
          or max by (job) (last_over_time(cachectl_hitrate_up[1d])) unless max by (job) (cachectl_hitrate_up)
          or max by (job) (last_over_time(cachectl_stale_up[1d])) unless max by (job) (cachectl_stale_up)
          or max by (job) (up == 0 and on (job, instance) (last_over_time(cachectl_audit_up[1d])
          or last_over_time(cachectl_hitrate_up[1d]) or last_over_time(cachectl_stale_up[1d])))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "An exporter of {{ $labels.job }} is gone, so its other alerts cannot fire."}

  - name: cachectl-audit
    rules:
      - alert: CacheAuditFailing
        expr: cachectl_audit_up == 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "The audit on {{ $labels.instance }} fails. Its log says why."}
      - alert: CacheAuditStuck
        expr: >
          time() - cachectl_audit_last_success_timestamp_seconds > 7200
          and cachectl_audit_up == 1
        labels: {severity: warning}
        annotations: {summary: "The figures of {{ $labels.instance }} are over two hours old."}
      - alert: CacheAuditSeesLittle
        expr: cachectl_audit_unseen_ratio > 0.5
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "The audit on {{ $labels.instance }} may not examine most keys. Check its ACL."}
      - alert: CacheEvictsHeavily
        expr: >
          increase(cachectl_audit_evicted_keys_total[30m])
          > on (job, instance) clamp_min(sum by (job, instance) (cachectl_audit_family_keys), 1000)
          or on (job, instance) cachectl_audit_findings{rule="eviction-velocity"} > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Evictions replace the cache of {{ $labels.instance }} within 30 minutes. Run cachectl size --observe."}
      - alert: CacheCriticalFinding
        expr: cachectl_audit_findings{severity="critical"} > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "The audit finds {{ $labels.rule }}. Run cachectl audit for the fix."}
      - alert: CacheFamilyDoubled
        expr: >
          cachectl_audit_family_memory_bytes > 2 * (cachectl_audit_family_memory_bytes offset 1d)
          and cachectl_audit_family_memory_bytes > on (instance) group_left 0.1 * cachectl_audit_used_memory_bytes
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.family }} takes twice the memory that it did a day ago."}
      - alert: CacheFamilyLosesTtls
        expr: cachectl_audit_family_ttl_ratio < (cachectl_audit_family_ttl_ratio offset 1d) - 0.2
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Fewer keys of {{ $labels.family }} have a TTL than a day ago."}

  - name: cachectl-hitrate
    rules:
      - alert: CacheSamplingFailing
        expr: cachectl_hitrate_up == 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Traffic cannot be sampled on {{ $labels.instance }}. Its log says why."}
      - alert: CacheSamplingSeesLittle
        expr: cachectl_hitrate_unseen_ratio > 0.5
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "Most reads on {{ $labels.instance }} are in no family. Run cachectl hitrate."}
      - alert: CacheHitRateFell
        expr: >
          increase(cachectl_hitrate_misses_total[15m])
          / (increase(cachectl_hitrate_hits_total[15m]) + increase(cachectl_hitrate_misses_total[15m]))
          > 0.1 + increase(cachectl_hitrate_misses_total[1d])
          / (increase(cachectl_hitrate_hits_total[1d]) + increase(cachectl_hitrate_misses_total[1d]))
          and increase(cachectl_hitrate_misses_total[15m]) > 100
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.family }} hits 10 points less than usual. Run cachectl hitrate."}

  - name: cachectl-stale
    rules:
      - alert: CacheStaleCheckFailing
        expr: >
          cachectl_stale_up == 0 or cachectl_stale_sampled == 0 or cachectl_stale_unseen_fields > 0
          or cachectl_stale_unknown > 0.5 * cachectl_stale_sampled
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.check }} cannot be compared with the database."}
      - alert: CacheServesStaleEntries
        expr: cachectl_stale_ratio > 0.001 or cachectl_stale_entries / cachectl_stale_sampled > 0.001
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of {{ $labels.check }} is stale."}

  - name: cachectl-follow
    rules:
      - alert: CacheFollowerDown
        expr: >
          max by (job) (cachectl_follow_leader) == 0
          or max by (job) (last_over_time(cachectl_follow_leader[1d])) unless max by (job) (cachectl_follow_leader)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No follower is at work, so keys stay stale. Run cachectl follow status."}
      - alert: CacheFollowerBehind
        expr: min by (job) (cachectl_follow_lag_seconds) > 30
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The follower is {{ $value | humanizeDuration }} behind."}
      - alert: CacheFollowerMissesChanges
        expr: cachectl_follow_problems > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "A table is not followed in full. Run cachectl follow status."}
      - alert: CacheSlotNearItsLimit
        expr: cachectl_follow_slot_retained_bytes > clamp_max(0.5 * cachectl_follow_slot_limit_bytes, 10e9)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The replication slot keeps {{ $value | humanize1024 }}B of WAL."}

  - name: cachectl-client
    rules:
      - alert: CacheSetUpWrongly
        expr: cachectl_client_setup_fault > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Redis refuses the password, certificate or ACL of {{ $labels.instance }}."}
      - alert: CacheBypassed
        expr: cachectl_client_breaker_open > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot reach Redis, so its reads go to the database."}
      - alert: CacheEvictionsPending
        expr: cachectl_client_pending_invalidations > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has evictions that Redis has not confirmed."}
      - alert: CacheValuesCannotBeStored
        expr: increase(cachectl_client_encode_errors_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Values of {{ $labels.family }} cannot be stored, so it never hits."}
