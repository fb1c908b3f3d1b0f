apiVersion: v2
name: lakerun
description: A write service for Apache Iceberg and Delta Lake tables
type: application
version: 0.1.0
appVersion: 0.1.0
# The image has no shell, so the pause before a stop is Kubernetes' own sleep action.
kubeVersion: ">=1.30.0-0"
