# For a scrape job named "ophtha". Every scheduler exports the metrics of all machines.
groups:
  - name: ophtha
    rules:
      - alert: OphthaDown
        expr: absent(up{job="ophtha"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Ophtha does not answer. See `systemctl status ophtha`.
      - alert: OphthaDatabaseLost
        expr: ophtha_database_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Ophtha has lost its database, and refuses images.
      - alert: OphthaRoleMissing
        expr: ophtha_roles == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No {{ $labels.role }} is running. See `journalctl -t ophtha`.
      - alert: OphthaModelFailed
        expr: ophtha_model_failed{mode="active"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} is damaged or cannot be loaded. `ophtha status` says why."
      - alert: OphthaKeratitisUnreported
        expr: ophtha_fk_unreported_seconds > 600
        labels: { severity: critical }
        annotations:
          summary: A current keratitis exam has had no report for ten minutes. See `ophtha exams list`.
      - alert: OphthaQueueSlow
        # 24 h, because analysis.glaucoma_window can defer glaucoma exams until the night.
        expr: ophtha_queue_age_seconds > 86400 and on (instance, task) ophtha_model_active == 1
        labels: { severity: warning }
        annotations:
          summary: A {{ $labels.task }} exam has been queued for a day. Add a worker.
      - alert: OphthaDeliveriesFailing
        expr: ophtha_deliveries_failed > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.destination }} does not take reports. They are kept; `ophtha doctor` says why."
      - alert: OphthaExamsNeedAttention
        expr: ophtha_queue_depth{state=~"failed|incomplete|holds|waiting"} > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.state }}: {{ $value }}. `ophtha status` says what to do."
      - alert: OphthaDrift
        # Ophtha runs the statistical test. The 1 h window prevents flapping near the threshold.
        expr: max_over_time(ophtha_drifting_devices[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: The results from a device have changed. `ophtha drift` says which, and how.
      - alert: OphthaDiskLow
        # Delivered exams are removed early at twice the reserve, so below that no more space can be freed.
        expr: ophtha_spool_free_bytes < 1.5 * ophtha_spool_reserve_bytes
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The spool's disk is nearly full of unfinished work. Images are about to be refused.
      - alert: OphthaBacklogNearCap
        expr: ophtha_backlog_bytes > 0.9 * ophtha_backlog_cap_bytes
        labels: { severity: warning }
        annotations:
          summary: Old studies and exams with no model are about to be refused. See `ophtha status`.
      - alert: OphthaWebhookFailing
        expr: ophtha_alerts_failing > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The webhook does not take alerts, so nobody may have heard of a keratitis result.
