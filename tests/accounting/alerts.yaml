# For `promtool test rules`.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'sweetspot_upstream_up{instance="a", upstream="1"}', values: 0x20}
      - {series: 'sweetspot_upstream_up{instance="a", upstream="2"}', values: 1x20}
      - {series: 'sweetspot_upstream_up{instance="b", upstream="3"}', values: 0x20}
      - {series: 'sweetspot_upstream_failures_total{instance="a", upstream="1"}', values: 0+1x20}
      - {series: 'sweetspot_upstream_failures_total{instance="b", upstream="3"}', values: 0+10x20}
      - {series: 'sweetspot_requests_total{instance="a"}', values: 0+100x20}
      - {series: 'sweetspot_requests_total{instance="b"}', values: 0+100x20}
      - {series: 'sweetspot_team_budget_joules{instance="a", team="search"}', values: 100x20}
      - {series: 'sweetspot_team_budget_spent_joules{instance="a", team="search"}', values: 95x20}
      - {series: 'sweetspot_team_budget_joules{instance="a", team="paused"}', values: 0x20}
      - {series: 'sweetspot_team_budget_spent_joules{instance="a", team="paused"}', values: 5x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="SweetSpotHasNoEngine"}', value: 1}
          - {labels: '{alertname="SweetSpotReplicaOut"}', value: 2}
          - {labels: '{alertname="SweetSpotEnginesFailing"}', value: 1}
          - {labels: '{alertname="SweetSpotTeamBudgetNearlySpent"}', value: 1}
