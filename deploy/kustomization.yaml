# kubectl apply -k deploy. docs/reference/deployment.md lists the two secrets that must exist first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shrinkship
resources:
  - kubernetes/namespace.yaml
  - kubernetes/migrate.yaml
  - kubernetes/server.yaml
  - kubernetes/proxy.yaml
images:
  - name: shrinkship
    newName: registry.example.com/shrinkship
    newTag: 0.1.0
configMapGenerator:
  - name: nginx
    files: [nginx.conf]
