# Each pod is one vLLM with a gateway in front of it. It needs Kubernetes 1.30, the Secret `sweetspot`, and a
# dcgm-exporter on port 9400 of each node. See docs/guides/deploy.md.
apiVersion: v1
kind: Service
metadata:
  name: llama
spec:
  clusterIP: None  # each pod is also llama-N.llama, for a router that chooses among them
  selector: {app: llama}
  ports: [{name: http, port: 8080}]
---
apiVersion: apps/v1
kind: StatefulSet  # a pod that keeps its name keeps what was learned about its engine
metadata:
  name: llama
spec:
  serviceName: llama
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: llama}
  template:
    metadata:
      labels: {app: llama}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      initContainers:
        - name: vllm
          restartPolicy: Always  # so it runs beside the gateway, and is stopped after it
          image: vllm/vllm-openai:v0.26.0
          command: [sh, -c]
          args:
            - >-
              nvidia-smi --query-gpu=uuid --format=csv,noheader | paste -sd, > /gpus/uuids &&
              exec vllm serve meta-llama/Llama-3.1-8B-Instruct --host 127.0.0.1 --enable-prompt-tokens-details
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: sweetspot, key: hf-token, optional: true}}
          startupProbe:
            exec: {command: [grep, -q, GPU, /gpus/uuids]}
            periodSeconds: 2
            failureThreshold: 30
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: gpus, mountPath: /gpus}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: gateway
          image: sweetspot-gateway
          command: [sh, -c]
          args:
            - GPU_UUIDS=`cat /gpus/uuids` exec sweetspot serve --config /etc/sweetspot/gateway.yaml
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: SWEETSPOT_LEDGER
              valueFrom: {secretKeyRef: {name: sweetspot, key: ledger}}
            - name: PROXY_SECRET
              valueFrom: {secretKeyRef: {name: sweetspot, key: proxy-secret}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: sweetspot, key: hf-token, optional: true}}
          ports: [{name: http, containerPort: 8080}]
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 10}  # the port closes at SIGTERM, so routers must hear of it first
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 3Gi}  # above max_buffered_bytes
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/sweetspot, readOnly: true}
            - {name: gpus, mountPath: /gpus, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: sweetspot}}
        - {name: gpus, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
