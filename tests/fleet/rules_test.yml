rule_files: [../../deploy/prometheus/modewatch.rules.yml]
evaluation_interval: 1m

# Each case lists the alerts that fire at some moments.
tests:
  - name: A warning becomes an alarm, outlasts a restart of the fleet, and is acknowledged
    interval: 1m
    input_series:
      - { series: 'up{job="modewatch"}', values: 1x20 }
      - { series: modewatch_point_unacknowledged_severity, values: 1 1 2 2 stale _ 2 0 0 2 }
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: [{ labels: '{alertname="ModewatchWarning"}', value: 1 }]
      - { expr: *firing, eval_time: 2m, exp_samples: &alarm [{ labels: '{alertname="ModewatchAlarm"}', value: 1 }] }
      - { expr: *firing, eval_time: 5m, exp_samples: *alarm }
      - { expr: *firing, eval_time: 7m, exp_samples: [] }
      - { expr: *firing, eval_time: 9m, exp_samples: *alarm }

  - name: A lost broker is one alert, not one for each gateway
    interval: 1m
    input_series:
      - { series: 'up{job="modewatch"}', values: 1x60 }
      - { series: modewatch_fleet_broker_connected, values: 0x29 1x30 }
      - { series: 'modewatch_gateway_up{gateway="a"}', values: 0x60 }
      - { series: 'modewatch_gateway_up{gateway="b"}', values: 0x35 1x25 }
      - { series: 'modewatch_point_state{gateway="a", state="silent"}', values: 1x60 }
    promql_expr_test:
      - { expr: *firing, eval_time: 25m, exp_samples: &blind [{ labels: '{alertname="ModewatchFleetBlind"}', value: 1 }] }
      - { expr: *firing, eval_time: 40m, exp_samples: [] }
      - { expr: *firing, eval_time: 50m, exp_samples: [{ labels: '{alertname="ModewatchGatewaySilent"}', value: 1 }] }

  - name: Nothing is scraped
    interval: 1m
    promql_expr_test:
      - { expr: *firing, eval_time: 5m, exp_samples: *blind }

  - name: Lasting faults and new losses alert; brief faults and old losses do not
    interval: 1m
    input_series:
      - { series: 'up{job="modewatch"}', values: 1x30 }
      - { series: 'modewatch_gateway_up{gateway="a"}', values: 1x30 }
      - { series: 'modewatch_gateway_problem{gateway="a"}', values: 1x30 }
      - { series: 'modewatch_point_state{gateway="a", point="p", state="sensor_fault"}', values: 1x30 }
      - { series: 'modewatch_point_state{gateway="a", point="q", state="silent"}', values: 1x30 }
      - { series: 'modewatch_gateway_dropped_messages_total{gateway="a"}', values: 7x10 9x20 }
      - { series: 'modewatch_fleet_messages_total{outcome="malformed"}', values: 1x10 2x20 }
      - { series: 'modewatch_fleet_messages_total{outcome="duplicate"}', values: 0+5x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 8m, exp_samples: [] }
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ModewatchGatewayDroppedMessages"}', value: 1 }
          - { labels: '{alertname="ModewatchGatewayProblem"}', value: 1 }
          - { labels: '{alertname="ModewatchMessagesRefused"}', value: 1 }
          - { labels: '{alertname="ModewatchPointSilent"}', value: 1 }
          - { labels: '{alertname="ModewatchSensorFault"}', value: 1 }
