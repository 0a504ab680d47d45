# kubectl apply -f examples/kubernetes-job.yaml      the image needs Muster, torch and train.py
apiVersion: v1
kind: Service
metadata: {name: train}
spec:
  clusterIP: None                       # gives each pod the name train-N.train
  publishNotReadyAddresses: true
  selector: {job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0                       # restarts are Muster's: add --max-restarts
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120   # time to save
      containers:
        - name: train
          image: example.com/you/train:latest
          command: [muster, torchrun, --nnodes=2, "--node-rank=$(JOB_COMPLETION_INDEX)", --master-addr=train-0.train,
                    --nproc-per-node=8, --shutdown-timeout=100, train.py]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}   # the default is 64 MB
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
