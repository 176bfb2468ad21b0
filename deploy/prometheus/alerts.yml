# Give each target the label `region`. docs/monitoring.md says what to do about each alert.
groups:
  - name: annostream
    rules:
      - alert: AnnostreamParked
        # A link parks what is too large for a peer.
        expr: >-
          sum by (region, reason) (increase(annostream_parked_total[1h])) > 0
          or sum by (region, reason) (increase(annostream_link_skipped_total{reason="oversized"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.region }} parked messages as {{ $labels.reason }} in the last hour."

      - alert: AnnostreamParkedQueueNotEmpty
        # The counters miss what a worker parks before its first scrape, and what the broker parks.
        # Over a range, since whatever reads the queue hides its messages meanwhile.
        expr: max by (region) (max_over_time(annostream_parked_queue_messages[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The parked queue of {{ $labels.region }} has a depth of {{ $value }}."

      - alert: AnnostreamBacklog
        # The lag needs a writer, and a timestamp from the producer. Writers that keep up fetch each
        # message at once, so a queue that is never empty is a backlog, however short it is.
        expr: min by (region) (min_over_time(annostream_writer_queue_messages[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The writers' queue of {{ $labels.region }} stays at a depth of {{ $value }} or more."

      - alert: AnnostreamQueuesUnseen
        expr: >-
          count by (region) (annostream_ready) unless
          (count by (region) (annostream_writer_queue_messages)
          and count by (region) (annostream_parked_queue_messages))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No worker of {{ $labels.region }} can see the depths of its queues."

      - alert: AnnostreamAuditLogDeleted
        # Over a range, since a node that restarts forgets the deletion.
        expr: >-
          time() - max by (region)
          (max_over_time(annostream_cache_audit_deleted_timestamp_seconds[1d]) > 0) < 86400
        labels: {severity: info}
        annotations:
          summary: "A cache node of {{ $labels.region }} deleted the oldest part of its audit log."

      - alert: AnnostreamOutboxOverflowed
        # Over a range, so that it stays while no link runs.
        expr: >-
          time() - max by (region, peer)
          (max_over_time(annostream_link_overflow_timestamp_seconds[1d]) > 0) < 86400
        labels: {severity: info}
        annotations:
          summary: "The outbox of {{ $labels.region }} for {{ $labels.peer }} overflowed."

      - alert: AnnostreamGapOpen
        expr: max by (region, peer) (max_over_time(annostream_link_gap_open[2m])) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.peer }} has not caught up with {{ $labels.region }}."

      - alert: AnnostreamGapNeedsSync
        expr: max by (region, peer) (annostream_link_gap_needs_sync) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.peer }} may lack annotations of {{ $labels.region }} until `sync --all` is run."

      - alert: AnnostreamTombstonesRefused
        expr: max by (region, peer) (annostream_link_tombstones_refused) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.peer }} still shows what {{ $labels.region }} has retracted."

      - alert: AnnostreamLinkWithoutStore
        expr: min by (region) (annostream_link_store_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A link of {{ $labels.region }} cannot use the store, so it cannot catch up."

      - alert: AnnostreamMessagesOwed
        expr: max by (region) (annostream_owed_messages) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The broker of {{ $labels.region }} refuses messages, which wait in the store."

      - alert: AnnostreamLagNearsMaxCacheAge
        # Over a range, since the lag is 0 between batches.
        expr: >-
          max by (region) (max_over_time(annostream_writer_lag_seconds[2m]))
          > 0.5 * min by (region) (annostream_cache_max_age_seconds)
        labels: {severity: critical}
        annotations:
          summary: "In {{ $labels.region }}, writes may leave the cache before they are stored."

      - alert: AnnostreamWriterBehind
        expr: max by (region) (max_over_time(annostream_writer_lag_seconds[2m])) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The writers of {{ $labels.region }} are {{ $value | humanizeDuration }} behind."

      - alert: AnnostreamLinkBehind
        expr: max by (region, peer) (annostream_link_lag_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.peer }} is {{ $value | humanizeDuration }} behind {{ $labels.region }}."

      - alert: AnnostreamProcessorBehind
        expr: max by (region, processor) (max_over_time(annostream_processor_lag_seconds[2m])) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.processor }} of {{ $labels.region }} is {{ $value | humanizeDuration }} behind."

      - alert: AnnostreamProcessorParked
        expr: sum by (region, processor) (increase(annostream_processor_parked_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.processor }} of {{ $labels.region }} parked inputs in the last hour."

      - alert: AnnostreamPeerDown
        expr: max by (region, peer) (annostream_link_peer_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.region }} cannot send to {{ $labels.peer }}."

      - alert: AnnostreamNotReady
        # A link is not ready while a peer is down, which has its own alert.
        expr: annostream_ready == 0 unless on (region, instance) annostream_link_peer_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The {{ $labels.worker }} at {{ $labels.instance }} cannot work."

      - alert: AnnostreamWorkersGone
        expr: >-
          count by (region, worker) (last_over_time(annostream_ready[1d]))
          unless count by (region, worker) (annostream_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.worker }} of {{ $labels.region }} answers."

      - alert: AnnostreamRedisFailing
        expr: sum by (region) (rate(annostream_redis_failures_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Redis fails the workers of {{ $labels.region }}, so the store does its work."

      - alert: AnnostreamCacheOutOfStep
        expr: annostream_cache_in_step == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache node at {{ $labels.instance }} sends every read to the store."
