# For a Prometheus in the cluster whose service account may list and watch pods.
global:
  scrape_interval: 15s
scrape_configs:
  - job_name: stoker
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: "app.kubernetes.io/component in (operator, worker)"}
    relabel_configs:
      # Stoker's workers and its operator, and no other pod with such a component.
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_managed_by
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
        regex: stoker;.*|.*;stoker
      # A finished job keeps its pods, for their logs.
      - action: keep
        source_labels: [__meta_kubernetes_pod_phase, __meta_kubernetes_pod_container_port_name]
        regex: Running;metrics
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
