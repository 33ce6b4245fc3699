global:
  scrape_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: sweetspot  # the alerts rely on this name
    authorization:
      credentials_file: metrics.key
    static_configs:
      - targets: ["gateway:8080"]
