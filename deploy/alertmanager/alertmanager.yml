# alertmanager --config.file=alertmanager.yml --web.listen-address=127.0.0.1:9093 --cluster.listen-address=
route:
  receiver: ticket
  group_by: [namespace, job, model]
  # A warning that passes, or turns into a page, within this time opens no ticket.
  group_wait: 3m
  group_interval: 10m
  repeat_interval: 24h
  routes:
    - receiver: page
      matchers: ['severity="critical"']
      group_wait: 10s
      group_interval: 1m
      repeat_interval: 4h

inhibit_rules:
  - source_matchers: ['alertname=~"Sidecar.*"', 'severity="critical"']
    target_matchers: ['alertname=~"Sidecar.*"', 'severity="warning"']
    equal: [namespace, job, model]

# Replace these two webhooks with your pager and your tracker.
receivers:
  - name: page
    webhook_configs:
      - url: http://localhost:5001/page
        send_resolved: true
  - name: ticket
    webhook_configs:
      - url: http://localhost:5001/ticket
        send_resolved: true
