# For Kubeflow's MPI Operator, with the image of deploy/Containerfile. trainrun finds the operator's hostfile
# through OMPI_MCA_orte_default_hostfile.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: lockstep
spec:
  slotsPerWorker: 8
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 20 # after a drain, the launcher fails until the worker is back
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          terminationGracePeriodSeconds: 70 # more than trainrun's --grace
          containers:
            - name: launcher
              image: lockstep
              command: [trainrun, --max-restarts, "3", --prtemca, plm_ssh_args, -oStrictHostKeyChecking=no]
              args: [trainer, --experiment, cifar10, --download, --datadir, /job/data, --model_dir, /job/runs/a]
    Worker:
      replicas: 2
      template:
        spec:
          terminationGracePeriodSeconds: 70
          containers:
            - name: worker
              image: lockstep
              command: [sh, -c, ssh-keygen -A && exec /usr/sbin/sshd -De -oStrictModes=no]
              readinessProbe:
                tcpSocket: {port: 22}
                periodSeconds: 2
              livenessProbe:
                tcpSocket: {port: 22}
                periodSeconds: 30
                timeoutSeconds: 10
                failureThreshold: 5
              # A suspension or a drain deletes the workers without waiting for the launcher, and the ranks end
              # with sshd. So they save first.
              lifecycle:
                preStop:
                  exec:
                    command: [sh, -c, pkill -USR1 -x trainer; while pgrep -x trainer; do sleep 0.5; done]
              resources:
                limits:
                  nvidia.com/gpu: 8
                  rdma/hca: 1 # as your RDMA device plugin names it; without adapters, remove this line
              securityContext:
                capabilities:
                  add: [IPC_LOCK] # RDMA pins the buffers that it sends
              volumeMounts:
                - {name: job, mountPath: /job}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: job
              persistentVolumeClaim: {claimName: lockstep}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
