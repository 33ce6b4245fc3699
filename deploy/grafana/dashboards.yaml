apiVersion: 1
providers:
  - {name: SweetSpot, type: file, options: {path: /etc/grafana/dashboards}}
