host: 0.0.0.0
log_format: json
wait_for_engines: false
accounting:
  ledger: ${SWEETSPOT_LEDGER}
  identity:
    header: x-litellm-user_api_key_user_id
    team_header: x-litellm-user_api_key_team_id
    secret: ${PROXY_SECRET}
    default: unnamed
models:
  - profile: llama-3.1-8b@h100-vllm
    upstreams:
      - url: http://127.0.0.1:8000/v1
        name: ${POD_NAME}  # each sidecar on one ledger needs its own
        meter: dcgm:http://${NODE_IP}:9400#${GPU_UUIDS}
