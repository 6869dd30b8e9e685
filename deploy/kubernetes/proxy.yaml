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
      terminationGracePeriodSeconds: 85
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
              exec: {command: [sleep, "30"]}  # until the load balancer's health checks have taken the node out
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
  # The rate limits count by the client's address. AWS's default, a Classic Load Balancer, hides it, and so does a
  # Network Load Balancer whose targets are pods. GCP and Azure pass it through, and ignore these annotations.
  annotations:
    service.beta.kubernetes.io/aws-load-balancer-type: nlb  # "external" gets none without AWS's own controller
    service.beta.kubernetes.io/aws-load-balancer-nlb-target-type: instance
    service.beta.kubernetes.io/aws-load-balancer-target-group-attributes: preserve_client_ip.enabled=true
    service.beta.kubernetes.io/aws-load-balancer-scheme: internet-facing  # that controller's default is internal
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local  # or a node that forwards a connection gives it its own address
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
