apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [sidecar.yaml]
images:
  - {name: sweetspot-gateway, newName: registry.example/sweetspot-gateway, newTag: 0.1.0}  # where you pushed it
configMapGenerator:
  - name: sweetspot
    files: [gateway.yaml]
    options: {disableNameSuffixHash: true}  # a new config is then a reload, and does not restart the engines
