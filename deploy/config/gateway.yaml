# The gateway of compose.yaml.
host: 0.0.0.0
log_format: json
wait_for_engines: false
accounting:
  ledger: ${SWEETSPOT_LEDGER}
  require_keys: true
models:
  - profile: ${PROFILE}
    upstreams:
      - {url: "http://vllm:8000/v1", meter: nvml}
