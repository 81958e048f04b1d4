groups:
  # Data is delayed, but nothing is lost. These problems resolve themselves with time, or when the failed
  # component is back.
  - name: scrollgate-late
    rules:
      - alert: ScrollgateLagging
        expr: max by (namespace, instance) (scrollgate_view_lag_seconds) > 10
        for: 5m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "{{ $labels.instance }} is more than 10 s behind the log."
          runbook_url: docs/runbook.md#scrollgatelagging
      - alert: ScrollgateWritesLimited
        expr: max by (namespace, instance) (scrollgate_view_limiting_writes) == 1
        for: 15m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "{{ $labels.instance }} cannot keep up with bulk writes, and is slowing them down."
          runbook_url: docs/runbook.md#scrollgatewriteslimited
      - alert: ScrollgateLaneUnserved
        # Only gateways export scrollgate_streams, so the `and` excludes the workers.
        expr: max by (namespace, lane) (scrollgate_view_settled and on (instance) scrollgate_streams) == 0
        for: 2m
        labels: {severity: critical, kind: late}
        annotations:
          summary: "No gateway can serve lane {{ $labels.lane }}."
          runbook_url: docs/runbook.md#scrollgatelaneunserved
      - alert: ScrollgateLaneUnwritten
        # Compares the number of lanes with the number that are being written. The `or` supplies a 0 when no
        # worker is running.
        expr: >-
          count by (namespace) (max by (namespace, lane) (scrollgate_view_settled))
          > (sum by (namespace) (scrollgate_writer_lanes) or 0 * count by (namespace) (scrollgate_view_settled))
        for: 2m
        labels: {severity: critical, kind: late}
        annotations:
          summary: Some lanes have no writer, so their changes are not reaching the feeds.
          runbook_url: docs/runbook.md#scrollgatelaneunwritten
      - alert: ScrollgateStandbyMissing
        # The second condition spares a deployment that has had only one worker for a day.
        expr: >-
          max by (namespace, lane) (scrollgate_standby_warm) == 0
          and on (namespace) max_over_time(count by (namespace) (scrollgate_standby_warm{lane="0"})[1d:5m]) > 1
        for: 15m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "Lane {{ $labels.lane }} has no warm standby, so losing its worker would stop its writes."
          runbook_url: docs/runbook.md#scrollgatestandbymissing
      - alert: ScrollgateBacklog
        expr: max by (namespace, lane) (scrollgate_inbox_backlog_batches) > 100
        for: 5m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "More than 100 batches of changes are waiting for the writer of lane {{ $labels.lane }}."
          runbook_url: docs/runbook.md#scrollgatebacklog
      - alert: ScrollgateTransactionStuck
        expr: max by (namespace, lane) (scrollgate_open_transaction_seconds) > 60
        labels: {severity: critical, kind: late}
        annotations:
          summary: "An open Kafka transaction has been blocking lane {{ $labels.lane }} for more than 60 s."
          runbook_url: docs/runbook.md#scrollgatetransactionstuck
      - alert: ScrollgateHintsLate
        expr: histogram_quantile(0.99, sum by (namespace, le) (rate(scrollgate_hint_delay_seconds_bucket[5m]))) > 4
        for: 10m
        labels: {severity: warning, kind: late}
        annotations:
          summary: Hints to working endpoints are being sent late.
          runbook_url: docs/runbook.md#scrollgatehintslate
      - alert: ScrollgateCredentialsUnchecked
        expr: sum by (namespace, service) (rate(scrollgate_auth_failures_total[2m])) > 0
        for: 5m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "Gateways cannot check credentials, because the provider's {{ $labels.service }} endpoint is failing."
          runbook_url: docs/runbook.md#scrollgatecredentialsunchecked
      - alert: ScrollgateKafkaTokenFailing
        expr: sum by (namespace, instance) (rate(scrollgate_kafka_token_failures_total[2m])) > 0
        for: 3m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "{{ $labels.instance }} cannot renew its token for Kafka."
          runbook_url: docs/runbook.md#scrollgatekafkatokenfailing
      - alert: ScrollgateEventsFailing
        expr: sum by (namespace) (increase(scrollgate_event_failures_total[5m])) > 0
        for: 3m
        labels: {severity: warning, kind: late}
        annotations:
          summary: Events cannot be stored, so admin and portal requests are refused.
          runbook_url: docs/runbook.md#scrollgateeventsfailing
      # The delay covers the time for which a crashed node's upload keeps the others from saving its lane.
      - alert: ScrollgateSnapshotsFailing
        expr: >-
          max by (namespace, instance) (scrollgate_snapshot_overdue_lanes) > 0
          or sum by (namespace, instance) (rate(scrollgate_snapshot_failures_total{operation=~"list|remove"}[10m])) > 0
        for: 2h
        labels: {severity: warning, kind: late}
        annotations:
          summary: "{{ $labels.instance }} cannot save or remove snapshots, so cold starts may be slow, and erased data may stay."
          runbook_url: docs/runbook.md#scrollgatesnapshotsfailing
      - alert: ScrollgateBackupTooOld
        expr: >-
          time() - max by (namespace) (scrollgate_backup_timestamp_seconds)
          > (max by (namespace) (scrollgate_backup_max_age_seconds) > 0)
        for: 1h
        labels: {severity: warning, kind: late}
        annotations:
          summary: The last backup is older than --backup-max-age, or there has been none.
          runbook_url: docs/runbook.md#scrollgatebackuptooold
      - alert: ScrollgateConsumersUntracked
        expr: >-
          min by (namespace, instance) (scrollgate_consumer_tracking_up) == 0
          or sum by (namespace, instance) (rate(scrollgate_consumer_save_failures_total[2m])) > 0
          or sum by (namespace, instance) (rate(scrollgate_consumer_updates_dropped_total[2m])) > 0
        for: 10m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "{{ $labels.instance }} cannot record its consumers, so a wrong copy could go unnoticed."
          runbook_url: docs/runbook.md#scrollgateconsumersuntracked
      - alert: ScrollgateShardUnreachable
        expr: sum by (namespace) (rate(scrollgate_shard_failures_total[2m])) > 0
        for: 3m
        labels: {severity: critical, kind: late}
        annotations:
          summary: Gateways cannot forward requests to another shard.
          runbook_url: docs/runbook.md#scrollgateshardunreachable
      - alert: ScrollgateProjectionLoading
        expr: max by (namespace, lane) (scrollgate_projections_loading) > 0
        for: 20m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "A projection is still being filled in lane {{ $labels.lane }}, so its readers get 503."
          runbook_url: docs/runbook.md#scrollgateprojectionloading
      - alert: ScrollgateSourceBehind
        expr: >-
          max by (namespace, source) (scrollgate_source_state{state="failing"}) > 0
          or max by (namespace, source) (scrollgate_source_lag) > 5000
          or max by (namespace, source) (scrollgate_source_lag_seconds) > 300
          or sum by (namespace, source) (increase(scrollgate_source_resyncs_total[6h])) > 6
        for: 15m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "The source {{ $labels.source }} is failing, or cannot keep up."
          runbook_url: docs/runbook.md#scrollgatesourcebehind
      - alert: ScrollgateSourceRetainsWal
        expr: max by (namespace, source) (scrollgate_source_retained_wal_bytes) > 10 * 1024 ^ 3
        for: 5m
        labels: {severity: critical, kind: late}
        annotations:
          summary: "PostgreSQL is keeping over 10 GiB of WAL for the source {{ $labels.source }}, which can fill its disk."
          runbook_url: docs/runbook.md#scrollgatesourceretainswal
      - alert: ScrollgateSourceWaiting
        expr: max by (namespace, source) (scrollgate_source_waiting{reason="open_transactions"}) > 0
        for: 10m
        labels: {severity: warning, kind: late}
        annotations:
          summary: "The source {{ $labels.source }} cannot start its snapshot, because it is waiting for open transactions."
          runbook_url: docs/runbook.md#scrollgatesourcewaiting

  # Data is missing or incorrect, and it stays that way until somebody acts.
  - name: scrollgate-wrong
    rules:
      - alert: ScrollgateFeedDamaged
        expr: max by (namespace, lane) (scrollgate_view_mismatched_feeds + scrollgate_view_short_partitions) > 0
        labels: {severity: critical, kind: wrong}
        annotations:
          summary: "Some feeds in lane {{ $labels.lane }} are damaged in the log, and are not being served."
          runbook_url: docs/runbook.md#scrollgatefeeddamaged
      - alert: ScrollgateTopicFault
        expr: max by (namespace, topic, fault, fix) (scrollgate_topic_faults{fault!="extra_partitions"}) > 0
        labels: {severity: critical, kind: wrong}
        annotations:
          summary: "The topic {{ $labels.topic }} has the fault {{ $labels.fault }}: {{ $labels.fix }}."
          runbook_url: docs/runbook.md#scrollgatetopicfault
      - alert: ScrollgateProjectionFailed
        expr: sum by (namespace) (increase(scrollgate_projection_failures_total[15m])) > 0
        labels: {severity: warning, kind: wrong}
        annotations:
          summary: An object or a feed could not be projected.
          runbook_url: docs/runbook.md#scrollgateprojectionfailed
      - alert: ScrollgateChangesRejected
        expr: sum by (namespace) (increase(scrollgate_decided_changes_total{outcome="rejected"}[15m])) > 0
        labels: {severity: warning, kind: wrong}
        annotations:
          summary: Changes were rejected, so feeds may differ from the provider's data.
          runbook_url: docs/runbook.md#scrollgatechangesrejected
      - alert: ScrollgateSchemaWarnings
        expr: sum by (namespace) (increase(scrollgate_schema_warnings_total[15m])) > 0
        labels: {severity: warning, kind: wrong}
        annotations:
          summary: Objects that do not match their collection's schema were published.
          runbook_url: docs/runbook.md#scrollgateschemawarnings
      # A consumer that repairs its copy by itself does so within the delay.
      - alert: ScrollgateCopyWrong
        expr: sum by (namespace) (max by (namespace, lane) (scrollgate_consumers_wrong)) > 0
        for: 5m
        labels: {severity: warning, kind: wrong}
        annotations:
          summary: "{{ $value }} of the tenants' copies differ from their feeds."
          runbook_url: docs/runbook.md#scrollgatecopywrong
      - alert: ScrollgateSourceStopped
        expr: max by (namespace, source) (scrollgate_source_state{state="stopped"}) > 0
        labels: {severity: critical, kind: wrong}
        annotations:
          summary: "The source {{ $labels.source }} has stopped, or is holding back a feed, until an operator acts."
          runbook_url: docs/runbook.md#scrollgatesourcestopped
      - alert: ScrollgateSourceSkipped
        expr: sum by (namespace, source) (increase(scrollgate_source_skipped_total[15m])) > 0
        labels: {severity: warning, kind: wrong}
        annotations:
          summary: "The source {{ $labels.source }} has skipped records, so feeds may be missing changes."
          runbook_url: docs/runbook.md#scrollgatesourceskipped
