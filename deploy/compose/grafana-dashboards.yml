apiVersion: 1
providers:
  - name: kneegate
    type: file
    options:
      path: /etc/grafana/dashboards
