apiVersion: v2
name: rollbook
description: The flight recorder for reinforcement learning
type: application
version: 0.2.0
appVersion: "0.2.0"
# For the disruption budget's unhealthyPodEvictionPolicy.
kubeVersion: ">=1.27.0-0"
