global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: kneegate
    static_configs:
      - targets: ["gateway-1:9464", "gateway-2:9464"]
