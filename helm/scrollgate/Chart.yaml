apiVersion: v2
name: scrollgate
description: A Kafka-backed, multi-tenant feed gateway
type: application
version: 0.1.0
appVersion: 0.1.0
# The preStop hook's sleep action.
kubeVersion: ">=1.30.0-0"
