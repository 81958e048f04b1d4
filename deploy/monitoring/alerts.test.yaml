# Unit tests for the alert rules. Run them with: promtool test rules deploy/monitoring/alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: no alert fires on a healthy deployment, even during a short disruption
    interval: 1m
    input_series:
      - {series: 'scrollgate_view_lag_seconds{instance="a",lane="0"}', values: 1x5 40 40 1x20}
      - {series: 'scrollgate_view_limiting_writes{instance="a"}', values: 0x5 1x10 0x15}
      - {series: 'scrollgate_view_settled{instance="a",lane="0"}', values: 1x5 0 1x20}
      - {series: 'scrollgate_streams{instance="a"}', values: 0x30}
      - {series: 'scrollgate_writer_lanes{instance="b"}', values: 1x5 0 1x20}
      - {series: 'scrollgate_inbox_backlog_batches{lane="0"}', values: 0x5 500 500 0x20}
      - {series: 'scrollgate_open_transaction_seconds{lane="0"}', values: 0x5 15 0x20}
      - {series: 'scrollgate_consumer_tracking_up{instance="a"}', values: 0 1x5 0 0 1x20}
      - {series: 'scrollgate_decided_changes_total{outcome="stale"}', values: 0+9x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[30m])
        eval_time: 25m
        exp_samples: []

  - name: delays fire every late alert, and no wrong alert
    interval: 1m
    input_series:
      - {series: 'scrollgate_view_lag_seconds{instance="a",lane="0"}', values: 0+60x30}
      - {series: 'scrollgate_view_settled{instance="a",lane="0"}', values: 0x30}
      # Instance b is a worker. It has the lane, but does not serve it, so ScrollgateLaneUnserved must still fire.
      - {series: 'scrollgate_view_settled{instance="b",lane="0"}', values: 1x30}
      - {series: 'scrollgate_streams{instance="a"}', values: 0x30}
      - {series: 'scrollgate_view_mismatched_feeds{lane="0"}', values: 0x30}
      - {series: 'scrollgate_view_short_partitions{lane="0"}', values: 0x30}
      - {series: 'scrollgate_inbox_backlog_batches{lane="0"}', values: 0+50x30}
      - {series: 'scrollgate_open_transaction_seconds{lane="0"}', values: 0+60x30}
      - {series: 'scrollgate_hint_delay_seconds_bucket{le="5"}', values: 0x30}
      - {series: 'scrollgate_hint_delay_seconds_bucket{le="+Inf"}', values: 0+9x30}
      - {series: 'scrollgate_auth_failures_total{service="jwks"}', values: 0+2x30}
      - {series: scrollgate_kafka_token_failures_total, values: 0+6x30}
      - {series: scrollgate_event_failures_total, values: 0+1x30}
      - {series: 'scrollgate_consumer_tracking_up{instance="a"}', values: 0x30}
      - {series: 'scrollgate_consumer_save_failures_total{instance="b"}', values: 0+60x30}
      - {series: 'scrollgate_consumer_updates_dropped_total{instance="c"}', values: 0+9x30}
      - {series: scrollgate_shard_failures_total, values: 0+2x30}
      - {series: 'scrollgate_view_limiting_writes{instance="a"}', values: 1x30}
      - {series: 'scrollgate_projections_loading{lane="0"}', values: 1x30}
      - {series: 'scrollgate_source_state{source="s",state="failing"}', values: 1x30}
      - {series: 'scrollgate_source_lag_seconds{source="app"}', values: 400x30}
      - {series: 'scrollgate_source_retained_wal_bytes{source="app"}', values: 11000000000x30}
      - {series: 'scrollgate_source_waiting{source="app",reason="open_transactions"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, kind) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="ScrollgateBacklog",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateConsumersUntracked",kind="late"}', value: 3}
          - {labels: '{alertname="ScrollgateCredentialsUnchecked",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateEventsFailing",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateHintsLate",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateKafkaTokenFailing",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateLagging",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateLaneUnserved",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateLaneUnwritten",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateProjectionLoading",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateShardUnreachable",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateSourceBehind",kind="late"}', value: 2}
          - {labels: '{alertname="ScrollgateSourceRetainsWal",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateSourceWaiting",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateTransactionStuck",kind="late"}', value: 1}
          - {labels: '{alertname="ScrollgateWritesLimited",kind="late"}', value: 1}

  - name: wrong data fires every wrong alert immediately, and no late alert
    interval: 1m
    input_series:
      - {series: 'scrollgate_view_lag_seconds{lane="0"}', values: 1x5}
      - {series: 'scrollgate_view_mismatched_feeds{lane="0"}', values: 0 0 1}
      - {series: 'scrollgate_view_short_partitions{lane="0"}', values: 0 0 0}
      - {series: 'scrollgate_decided_changes_total{outcome="rejected"}', values: 0 0 1}
      - {series: scrollgate_projection_failures_total, values: 0 0 1}
      - {series: scrollgate_schema_warnings_total, values: 0 0 1}
      - {series: 'scrollgate_source_state{source="s",state="stopped"}', values: 0 0 1}
      - {series: 'scrollgate_source_skipped_total{source="s"}', values: 0 0 1}
      - {series: 'scrollgate_topic_faults{topic="t",fault="wrong_setting",fix="f"}', values: _ _ 1}
      - {series: 'scrollgate_topic_faults{topic="t",fault="extra_partitions",fix="f"}', values: 1 1 1}
    promql_expr_test:
      - expr: count by (alertname, kind) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="ScrollgateChangesRejected",kind="wrong"}', value: 1}
          - {labels: '{alertname="ScrollgateFeedDamaged",kind="wrong"}', value: 1}
          - {labels: '{alertname="ScrollgateProjectionFailed",kind="wrong"}', value: 1}
          - {labels: '{alertname="ScrollgateSchemaWarnings",kind="wrong"}', value: 1}
          - {labels: '{alertname="ScrollgateSourceSkipped",kind="wrong"}', value: 1}
          - {labels: '{alertname="ScrollgateSourceStopped",kind="wrong"}', value: 1}
          - {labels: '{alertname="ScrollgateTopicFault",kind="wrong"}', value: 1}

  - name: a wrong copy fires an alert until it is repaired, and a consumer that is behind fires none
    interval: 1m
    input_series:
      # Both gateways report the same two copies.
      - {series: 'scrollgate_consumers_wrong{instance="a",lane="0"}', values: 0 2x10 0x5}
      - {series: 'scrollgate_consumers_wrong{instance="b",lane="0"}', values: 0 2x10 0x5}
      - {series: 'scrollgate_consumers_behind{instance="a",lane="0",age="1d"}', values: 9x20}
    alert_rule_test:
      - {alertname: ScrollgateCopyWrong, eval_time: 4m, exp_alerts: []}
      - alertname: ScrollgateCopyWrong
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, kind: wrong}
            exp_annotations:
              summary: 2 of the tenants' copies differ from their feeds.
              runbook_url: docs/runbook.md#scrollgatecopywrong
      - {alertname: ScrollgateCopyWrong, eval_time: 13m, exp_alerts: []}

  - name: a lane without a warm standby fires an alert, unless there has been only one worker
    interval: 1m
    input_series:
      - {series: 'scrollgate_standby_warm{namespace="pair",instance="a",lane="0"}', values: 0x30}
      - {series: 'scrollgate_standby_warm{namespace="pair",instance="a",lane="1"}', values: 1x30}
      - {series: 'scrollgate_standby_warm{namespace="pair",instance="b",lane="0"}', values: 1x6 stale}
      - {series: 'scrollgate_standby_warm{namespace="alone",instance="c",lane="0"}', values: 0x30}
    alert_rule_test:
      - {alertname: ScrollgateStandbyMissing, eval_time: 18m, exp_alerts: []}
      - alertname: ScrollgateStandbyMissing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, kind: late, namespace: pair, lane: "0"}
            exp_annotations:
              summary: Lane 0 has no warm standby, so losing its worker would stop its writes.
              runbook_url: docs/runbook.md#scrollgatestandbymissing

  - name: snapshots that stay overdue or cannot be removed fire an alert, and a short outage fires none
    interval: 1m
    input_series:
      - {series: 'scrollgate_snapshot_overdue_lanes{instance="overdue"}', values: 1x130}
      - {series: 'scrollgate_snapshot_failures_total{instance="denied",operation="remove"}', values: 0+1x130}
      - {series: 'scrollgate_snapshot_failures_total{instance="outage",operation="list"}', values: 0+1x30 30x100}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="ScrollgateSnapshotsFailing",alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - {labels: '{instance="overdue"}', value: 1}
          - {labels: '{instance="denied"}', value: 1}

  - name: a backup that is too old fires an alert only where a maximum age is set
    interval: 1m
    input_series:
      - {series: 'scrollgate_backup_timestamp_seconds{namespace="old"}', values: 60x130}
      - {series: 'scrollgate_backup_max_age_seconds{namespace="old"}', values: 1800x130}
      - {series: 'scrollgate_backup_timestamp_seconds{namespace="recent"}', values: 0+60x130}
      - {series: 'scrollgate_backup_max_age_seconds{namespace="recent"}', values: 1800x130}
      - {series: 'scrollgate_backup_timestamp_seconds{namespace="unset"}', values: 0x130}
      - {series: 'scrollgate_backup_max_age_seconds{namespace="unset"}', values: 0x130}
    promql_expr_test:
      - expr: count by (namespace) (ALERTS{alertname="ScrollgateBackupTooOld",alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - {labels: '{namespace="old"}', value: 1}
