"""The source of the chart's Grafana dashboards. `make generate` writes their JSON."""
