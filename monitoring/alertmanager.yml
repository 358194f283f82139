# Routes the three grades of alerts.yml. Put your own pager, chat and tracker in the receivers.
route:
  receiver: ticket
  group_by: [alertname, job]
  routes:
    - matchers: ['severity = "P0"']
      receiver: pager
      group_wait: 10s
      repeat_interval: 30m
    - matchers: ['severity = "P1"']
      receiver: chat
      repeat_interval: 4h
    - matchers: ['severity = "P2"']
      receiver: ticket
      repeat_interval: 24h

inhibit_rules:
  - source_matchers: ['alertname = "QuotaStoreLost"']
    target_matchers: ['alertname =~ "QuotaStoreFailing|QuotaStoreSlow"']
    equal: [job]
  - source_matchers: ['alertname = "QuotaCoreRuleRefusingMost"']
    target_matchers: ['alertname =~ "QuotaRefusalsHigh|QuotaNearLimit"']
    equal: [job, rule]

receivers:
  - name: pager
    webhook_configs: [{ url: "https://pager.example/alerts" }]
  - name: chat
    webhook_configs: [{ url: "https://chat.example/alerts" }]
  - name: ticket
    webhook_configs: [{ url: "https://tracker.example/alerts" }]
