# Prometheus alert rules. They expect the scrape job to be named cri-shim.
groups:
  - name: cri-shim
    rules:
      - alert: CriShimDown
        expr: up{job="cri-shim"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "cri-shim on {{ $labels.instance }} does not answer."
          description: Containers keep running, but none can start or stop. Run `cri-shim doctor` there.
      - alert: CriShimKeeperDown
        expr: cri_shim_keeper_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No keeper answers on {{ $labels.instance }}."
          description: Containers block once their output fills. See /run/cri-shim/keeper/errors.log.
      - alert: CriShimKeeperRestarting
        expr: increase(cri_shim_keeper_reconnections_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The keeper on {{ $labels.instance }} keeps being replaced."
          description: See /run/cri-shim/keeper/errors.log.
      - alert: CriShimContainerLogsDropped
        expr: increase(cri_shim_container_log_dropped_bytes_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Container output is being dropped on {{ $labels.instance }}."
          description: A log disk is full or failing. The daemon's log names the containers.
      - alert: CriShimNetworkNotReady
        expr: cri_shim_network_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Pods on {{ $labels.instance }} cannot get a network."
          description: Run `cri-shim doctor` there.
      - alert: CriShimCallsFailing
        expr: |
          sum by (instance, rpc) (rate(cri_shim_rpc_requests_total{
            rpc!~"PullImage|ExecSync",
            code=~"UNKNOWN|INTERNAL|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[10m]))
          / sum by (instance, rpc) (rate(cri_shim_rpc_requests_total[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.rpc }} keeps failing on {{ $labels.instance }}."
          description: The daemon's log has each cause.
      - alert: CriShimPodStartsSlow
        expr: |
          histogram_quantile(0.9, sum by (instance, le) (
            rate(cri_shim_rpc_duration_seconds_bucket{rpc="RunPodSandbox"}[10m]))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pods take over 10 s to start on {{ $labels.instance }}."
          description: cri_shim_step_duration_seconds shows which step is slow.
      - alert: CriShimPullsWaiting
        expr: cri_shim_pulls{state="queued"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Pulls have queued for 30 minutes on {{ $labels.instance }}."
          description: Run `cri-shim pulls` there.
      - alert: CriShimReloadFailed
        expr: cri_shim_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "cri-shim on {{ $labels.instance }} rejected its new configuration."
          description: It runs on the old one, and would not start again. Run `cri-shim config check`.
      - alert: CriShimContainersOutOfMemory
        expr: increase(cri_shim_oom_kills_total[15m]) > 5
        labels: {severity: info}
        annotations:
          summary: "Containers keep running out of memory on {{ $labels.instance }}."
          description: Their pods show the reason OOMKilled.
