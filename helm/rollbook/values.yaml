image:
  # No image is published: name one of yours that has `rollbook` on its PATH.
  repository: rollbook
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

auth:
  # What clients present as ROLLBOOK_TOKEN. Empty means a random one, made at install and kept by upgrades.
  token: ""

persistence:
  # Of the volume that holds the store. An upgrade cannot change either value.
  size: 20Gi
  # Empty means the cluster's default class.
  storageClass: ""
