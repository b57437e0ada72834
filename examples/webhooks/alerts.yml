groups:
  - name: dlx-retry
    rules:
      # A counter appears with its first message, which `increase` alone would miss.
      - alert: MessagesParked
        expr: >
          increase(dlx_retry_parked_total[10m]) > 0
          or (dlx_retry_parked_total unless dlx_retry_parked_total offset 10m)
        annotations:
          summary: "{{ $labels.queue }} parked messages ({{ $labels.reason }}, {{ $labels.kind }})"
          action: "dlx list {{ $labels.queue }}"

      - alert: ConsumerPaused
        expr: dlx_retry_paused == 1
        for: 5m
        annotations:
          summary: "{{ $labels.queue }} is waiting out an outage"

      - alert: MovesStuck
        expr: dlx_retry_stuck_moves > 0
        for: 5m
        annotations:
          summary: "{{ $labels.queue }} cannot publish to a holding queue or its parking lot"

      - alert: ConsumerStalled
        expr: dlx_retry_stalled == 1
        for: 1m
        annotations:
          summary: "{{ $labels.queue }} can run nothing; its log has the cause"
