apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  selector:
    matchLabels: {app: server}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: server}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8470"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 70
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: server}
      containers:
        - name: server
          image: shrinkship
          # The drain lasts until every node has stopped sending new connections to a pod that is ending.
          args: [serve, --workers=1, --drain-seconds=10]
          envFrom:
            - secretRef: {name: shrinkship}
          env:
            # Named one by one so that no pod starts without them, on storage of its own.
            - name: SHRINKSHIP_DATABASE
              valueFrom:
                secretKeyRef: {name: shrinkship, key: SHRINKSHIP_DATABASE}
            - name: SHRINKSHIP_BLOBS
              valueFrom:
                secretKeyRef: {name: shrinkship, key: SHRINKSHIP_BLOBS}
            - name: SHRINKSHIP_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: shrinkship, key: SHRINKSHIP_ADMIN_TOKEN}
          ports:
            - {name: http, containerPort: 8470}
          startupProbe:  # allows for waiting on a migration
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 512Mi, ephemeral-storage: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {sizeLimit: 8Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: server  # the name and port in nginx.conf
spec:
  selector: {app: server}
  ports:
    - {name: http, port: 8470, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: server
spec:
  podSelector:
    matchLabels: {app: server}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: proxy}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: server
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: server}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 900}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: server}
