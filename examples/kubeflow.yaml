# Phalanx on Kubeflow Trainer v2:  kubectl apply -f kubeflow.yaml
# It needs an image with Phalanx installed, and a ReadWriteMany volume claim, `phalanx-shared`, that holds run.yaml and
# the data. The run's folder is made there. This manifest has not been applied to a real cluster.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: phalanx
spec:
  mlPolicy:
    numNodes: 1
    torch: {} # Makes Trainer set the PET_ variables.
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # No rule is FailJob: one pod may fail alone, for a missing GPU or mount, while the others train on. Where the
              # run has failed or its input is bad, every pod fails each time, and so the job soon reaches this limit.
              backoffLimit: 20
              podFailurePolicy:
                rules: # These pods are replaced, however often, and join the others.
                  - action: Ignore # It was evicted or preempted, or its machine was lost.
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
                  - action: Ignore # It saved and stopped, or was barred, or too few nodes were left.
                    onExitCodes: {containerName: node, operator: In, values: [75]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 300 # Time to finish a step and save, after SIGTERM.
                  containers:
                    - name: node
                      image: registry.example.com/phalanx:latest
                      volumeMounts:
                        - {name: shared, mountPath: /shared}
                        - {name: shared-memory, mountPath: /dev/shm}
                  volumes:
                    - name: shared
                      persistentVolumeClaim: {claimName: phalanx-shared}
                    - name: shared-memory # For NCCL.
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: first-run
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: phalanx
  trainer:
    numNodes: 2 # Spares included.
    # No torchrun and no shell: Phalanx starts a rank for each GPU, and must be the process that gets SIGTERM.
    command: [phalanx, train, /shared/run.yaml]
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
