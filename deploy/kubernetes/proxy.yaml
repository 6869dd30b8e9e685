apiVersion: apps/v1
kind: Deployment
metadata:
  name: proxy
spec:
  selector:
    matchLabels: {app: proxy}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: proxy}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        runAsGroup: 101
        fsGroup: 101
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 70
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: proxy}
      containers:
        - name: nginx
          image: nginxinc/nginx-unprivileged:1.28-alpine
          command: [nginx, -e, stderr, -g, "daemon off;"]
          ports:
            - {name: https, containerPort: 8443}
          # These ask nothing of the replicas: without them, the proxy still serves its files.
          readinessProbe:
            tcpSocket: {port: https}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: https}
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "15"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi, ephemeral-storage: 10Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nginx, readOnly: true}
            - {name: tls, mountPath: /etc/shrinkship/tls, readOnly: true}
            - {name: offers, mountPath: /run/nginx}
            - {name: files, mountPath: /var/cache/nginx}
      volumes:
        - {name: config, configMap: {name: nginx}}
        - {name: tls, secret: {secretName: shrinkship-tls, defaultMode: 0440}}
        - {name: offers, emptyDir: {medium: Memory, sizeLimit: 384Mi}}
        - {name: files, emptyDir: {sizeLimit: 12Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: proxy
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local  # keeps each client's address, which the rate limits count by
  selector: {app: proxy}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: proxy
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: proxy}
  minReplicas: 2
  maxReplicas: 20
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
  name: proxy
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: proxy}
