apiVersion: v1
kind: Namespace
metadata:
  name: shrinkship
  labels:
    pod-security.kubernetes.io/enforce: restricted
