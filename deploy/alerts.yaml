groups:
  - name: sweetspot
    rules:
      - alert: SweetSpotDown
        expr: up{job="sweetspot"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} cannot be scraped."
      - alert: SweetSpotHasNoEngine
        expr: max by (instance) (sweetspot_upstream_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} has no engine that takes requests."
      - alert: SweetSpotReplicaOut
        expr: sweetspot_upstream_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The replica {{ $labels.upstream }} is left out. /health says why."
      - alert: SweetSpotEnginesFailing
        expr: sum by (instance) (rate(sweetspot_upstream_failures_total[5m]))
          > 0.05 * sum by (instance) (rate(sweetspot_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The engines behind {{ $labels.instance }} fail more than 5% of its requests."
      - alert: SweetSpotLedgerDown
        expr: sweetspot_ledger_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to the ledger. Keys with a budget get 503, and a restart loses rows."
      - alert: SweetSpotOverloaded
        expr: sum by (instance, code) (rate(sweetspot_refusals_total{code=~"too_many_requests|too_many_bytes"}[5m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is full, and refuses requests with {{ $labels.code }}."
      - alert: SweetSpotOutOfDescriptors
        expr: process_open_fds{job="sweetspot"} > 0.8 * process_max_fds{job="sweetspot"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of open files."
      - alert: SweetSpotReloadFailed
        expr: sweetspot_config_reload_ok == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and would not start with it. Its log says why."
      - alert: SweetSpotMeterDown
        expr: sweetspot_meter_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The meter of {{ $labels.upstream }} fails, so its requests are charged by estimate."
      - alert: SweetSpotMeterSlow
        expr: sweetspot_meter_refresh_seconds > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The meter of {{ $labels.upstream }} refreshes too rarely to meter bursts."
      - alert: SweetSpotProfileDrift
        expr: abs(sweetspot_profile_drift_ratio) > 0.3
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "The profile of {{ $labels.upstream }} is more than 30% from its meter, and limits in joules use the profile."
      - alert: SweetSpotKeyBudgetNearlySpent
        expr: max by (key, period) (sweetspot_budget_spent_joules / (sweetspot_budget_joules > 0)) > 0.9
        for: 5m
        labels: {severity: info}
        annotations:
          summary: "The key {{ $labels.key }} has spent more than 90% of its budget."
      - alert: SweetSpotTeamBudgetNearlySpent
        expr: max by (team, period) (sweetspot_team_budget_spent_joules / (sweetspot_team_budget_joules > 0)) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The team {{ $labels.team }} has spent more than 90% of its budget."
