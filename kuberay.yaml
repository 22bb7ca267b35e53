# A head, a GPU pod to run on, and build pods that come and go with demand, for KubeRay 1.6 or later.
#
# Before you apply it, name an image of your own with Ray 2.61.0, torch 2.14.1, g++, Python's headers and
# raycompile. All pods use it, so that their toolchains match. KubeRay makes the token, in a Secret, and gives
# it to these pods with RAY_AUTH_MODE=token. A program in any other pod needs that variable, and the token in
# RAY_AUTH_TOKEN.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raycompile
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        securityContext:
          fsGroup: 100  # Lets the user of Ray's images write to the volume.
        containers:
          - name: ray
            image: &image registry.example.com/raycompile:ray2.61.0-torch2.14.1
            env:
              - {name: XDG_CACHE_HOME, value: /cache}  # The store goes here.
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: store, mountPath: /cache}
        volumes:
          - name: store
            persistentVolumeClaim: {claimName: raycompile-store}
  workerGroupSpecs:
    - groupName: builder
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: *image
              resources:
                limits: {cpu: "16", memory: 32Gi}
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: *image
              resources:
                limits: {cpu: "12", memory: 96Gi, nvidia.com/gpu: "1"}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: raycompile-store
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
# Only pods of this namespace may reach the cluster. Add KubeRay's operator if you submit RayJobs to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: raycompile
spec:
  podSelector:
    matchLabels: {ray.io/cluster: raycompile}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
