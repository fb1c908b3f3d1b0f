"""The image, the Helm chart, the Compose file, the dashboard and the alerts."""
