# One fault is one alert, however its labels move. `promtool test rules deploy/prometheus/tests/*.yml`
rule_files: [../rules.yml]
evaluation_interval: 10s

tests:
  - name: a fault of twenty seconds never fires
    interval: 10s
    input_series:
      - series: &saturated sidecar_incident{job="j", instance="a", model="m", kind="saturated", severity="critical", layer="act", culprit="fc"}
        values: _x6 1x1 stale _x3 1x1 stale
    promql_expr_test:
      - {expr: &fired 'group by (alertname, instance, layer) (count_over_time(ALERTS{alertstate="firing"}[1h]))', eval_time: 10m, exp_samples: []}

  - name: a culprit that alternates between two layers still pages, once
    interval: 10s
    input_series:
      - {series: *saturated, values: &even 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale}
      - series: sidecar_incident{job="j", instance="a", model="m", kind="saturated", severity="critical", layer="act", culprit="norm"}
        values: &odd _ 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale 1 stale
    promql_expr_test:
      - {expr: *fired, eval_time: 30s, exp_samples: &once [{labels: '{alertname="SidecarLayerSaturated", instance="a", layer="act"}', value: 1}]}
      - {expr: *fired, eval_time: 10m, exp_samples: *once}

  - name: so does a layer that alternates
    interval: 10s
    input_series:
      - {series: *saturated, values: *even}
      - series: &elsewhere sidecar_incident{job="j", instance="a", model="m", kind="saturated", severity="critical", layer="other", culprit="other.fc"}
        values: *odd
    promql_expr_test:
      - {expr: *fired, eval_time: 30s, exp_samples: *once}
      - {expr: *fired, eval_time: 10m, exp_samples: *once}

  - name: a kind that alternates pages as the higher one
    interval: 10s
    input_series:
      - series: &scale sidecar_incident{job="j", instance="a", model="m", kind="scale", severity="critical", layer="fc", culprit="fc"}
        values: *even
      - {series: *saturated, values: *odd}
    promql_expr_test:
      - {expr: *fired, eval_time: 40s, exp_samples: *once}
      - {expr: *fired, eval_time: 10m, exp_samples: *once}

  - name: a lesser finding that outlasts the fix does not page again
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x11 stale}
      - {series: *scale, values: _x12 1x17 stale}
    promql_expr_test:
      - {expr: *fired, eval_time: 10m, exp_samples: *once}
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}

  - name: a higher symptom that shows before the page gives the page its name
    interval: 10s
    input_series:
      - {series: *scale, values: 1x2 stale}
      - {series: *saturated, values: _x3 1x120}
    promql_expr_test:
      - {expr: *fired, eval_time: 20m, exp_samples: *once}

  - name: one that shows just after it, or minutes later as under light traffic, is the same fault
    interval: 10s
    input_series:
      - {series: *scale, values: 1x3 stale}
      - {series: *saturated, values: _x4 1x120}
    promql_expr_test:
      - {expr: *fired, eval_time: 20m, exp_samples: &scaled [{labels: '{alertname="SidecarLayerScaleShifted", instance="a", layer="fc"}', value: 1}]}
      - {expr: 'group by (alertname, instance, layer) (ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: *scaled}

  - name: a higher finding with another culprit is another fault
    interval: 10s
    input_series:
      - {series: *scale, values: 1x11 stale}
      - {series: *elsewhere, values: _x12 1x60}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing", layer="other"})', eval_time: 2m30s, exp_samples: [{labels: "{}", value: 1}]}

  - name: NaN is news even while the model already pages
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x11 stale}
      - series: sidecar_incident{job="j", instance="a", model="m", kind="nonfinite", severity="critical", layer="fc", culprit="fc"}
        values: _x12 1x60
    promql_expr_test:
      - expr: &firing 'group by (alertname, instance, layer) (ALERTS{alertstate="firing"})'
        eval_time: 5m
        exp_samples: [{labels: '{alertname="SidecarNonFiniteValues", instance="a", layer="fc"}', value: 1}]

  - name: a fault that has moved to another culprit for good is renamed after ten minutes
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x5 stale}
      - {series: *elsewhere, values: _x6 1x90}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: *once}
      - {expr: *firing, eval_time: 14m, exp_samples: &moved [{labels: '{alertname="SidecarLayerSaturated", instance="a", layer="other"}', value: 1}]}

  - name: muting one layer lets the next one page at once
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x5 stale}
      - series: sidecar_muted_finding{job="j", instance="a", model="m", kind="saturated", severity="critical", layer="act"}
        values: _x6 2x90
      - {series: *elsewhere, values: _x6 1x90}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: *moved}

  - name: and so does muting one symptom of a culprit that has two
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x11 stale}
      - series: sidecar_muted_finding{job="j", instance="a", model="m", kind="saturated", severity="critical", layer="act"}
        values: _x12 2x90
      - {series: *scale, values: _x12 1x90}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: *scaled}

  - name: a later fault has its own labels
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x5 stale}
      - {series: *elsewhere, values: _x24 1x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: *moved}

  - name: a restart with the same bad weights neither resolves nor pages again, even under a new name
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x11 stale}
      - series: &second sidecar_incident{job="j", instance="b", model="m", kind="saturated", severity="critical", layer="act", culprit="fc"}
        values: _x21 1x120
    promql_expr_test:
      - {expr: *firing, eval_time: 3m20s, exp_samples: *once}
      - {expr: *firing, eval_time: 3m40s, exp_samples: *once}
      - {expr: *fired, eval_time: 20m, exp_samples: *once}

  - name: a fault that spreads to three replicas, and leaves the first, is one alert
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x30 stale}
      - {series: *second, values: _x10 1x120}
      - series: sidecar_incident{job="j", instance="c", model="m", kind="scale", severity="critical", layer="fc", culprit="fc"}
        values: _x20 1x120
    promql_expr_test:
      - {expr: *fired, eval_time: 20m, exp_samples: *once}

  - name: two models, and one model in two namespaces, alert apart
    interval: 10s
    input_series:
      - {series: *saturated, values: 1x6}
      - series: sidecar_incident{job="j", instance="a", model="n", kind="saturated", severity="critical", layer="act"}
        values: 1x6
      - series: sidecar_incident{namespace="staging", job="j", instance="b", model="m", kind="scale", severity="critical", layer="fc"}
        values: 1x6
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 1m, exp_samples: [{labels: "{}", value: 3}]}

  - name: a warning on one replica does not hide a page on another
    interval: 10s
    input_series:
      - series: sidecar_incident{job="j", instance="b", model="m", kind="nonfinite", severity="warning", layer="fc", culprit="input"}
        values: 1x30
      - {series: *saturated, values: _x6 1x30}
    promql_expr_test:
      - {expr: 'group by (alertname, instance, layer) (ALERTS{alertstate="firing", severity="critical"})', eval_time: 2m, exp_samples: *once}

  - name: scrapes a minute apart still page
    interval: 1m
    input_series:
      - {series: *saturated, values: 1x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 30s, exp_samples: *once}
