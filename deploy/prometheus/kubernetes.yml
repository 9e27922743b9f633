# Scrapes every sidecar in the cluster, for a Prometheus that runs in it without the Operator.
scrape_configs:
  - job_name: warpproxy
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - {action: keep, source_labels: [__meta_kubernetes_pod_container_port_name], regex: warp-metrics}
      - {action: keep, source_labels: [__meta_kubernetes_pod_phase], regex: Running}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
