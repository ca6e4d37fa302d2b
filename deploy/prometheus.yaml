# For the Prometheus in compose.yaml. It shows alerts at /alerts; add an `alerting` section to have them sent.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  # The rules select this name.
  - job_name: rollbook
    authorization:
      credentials_file: /run/secrets/rollbook_token
    static_configs:
      - targets: ["rollbook:7656"]
