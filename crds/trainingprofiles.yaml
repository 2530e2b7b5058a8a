# Generated from the schema by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingprofiles.kubetron.dev
spec:
  group: kubetron.dev
  scope: Cluster
  names:
    kind: TrainingProfile
    listKind: TrainingProfileList
    plural: trainingprofiles
    singular: trainingprofile
    shortNames:
    - ktp
    categories:
    - kubetron
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: A cluster's defaults for TrainingRecipes.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: What a platform team sets once for all runs.
            properties:
              topology:
                maxItems: 8
                type: array
                description: The levels of the network, widest first. The last, `node`, is implied.
                items:
                  type: object
                  properties:
                    name:
                      maxLength: 63
                      minLength: 1
                      type: string
                      description: What recipes and the status call it, such as `leaf`.
                    nodeLabel:
                      maxLength: 317
                      pattern: ^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$
                      type: string
                      description: The node label whose value names a domain of this level.
                    nvlink:
                      type: boolean
                      description: 'Whether NVLink joins the nodes of one domain, as in a GB200 rack. Default: false.'
                    cost:
                      maximum: 1000000
                      type: number
                      description: 'What a byte pays to leave a domain of this level, where leaving NVLink costs
                        1. Default: 1 with `nvlink`; otherwise 2 for the narrowest level, and twice as much for
                        each wider one.'
                      minimum: 0
                      exclusiveMinimum: true
                  required:
                  - name
                  - nodeLabel
              provisioning:
                type: object
                description: How a run that is short of nodes asks the cluster autoscaler for more, where the cluster
                  has ProvisioningRequests. An edit also reaches the runs that wait.
                properties:
                  className:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: 'The provisioningClassName of each request. With `none`, no request is made. Default:
                      best-effort-atomic-scale-up.autoscaling.x-k8s.io.'
                  parameters:
                    type: object
                    description: The parameters of each request, which depend on its class.
                    additionalProperties:
                      maxLength: 255
                      type: string
              defaults:
                type: object
                description: How to run, never what to train. They override a preset, and a recipe overrides them.
                properties:
                  image:
                    pattern: ^\S+$
                    type: string
                    description: 'The trainer''s image. The chart sets it in the default profile. Default: kubetron-trainer:0.1.0.'
                  env:
                    type: array
                    description: Environment variables of the trainer, as a container's. They merge by name.
                    items:
                      type: object
                      properties:
                        name:
                          pattern: ^[ -<>-~]+$
                          type: string
                          description: The variable's name.
                        value:
                          type: string
                          description: Its value, which is written to no file of the run's folder. A token belongs
                            in a Secret.
                        valueFrom:
                          type: object
                          description: Where to read it from, as in a container.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                  volumes:
                    type: array
                    description: Claims to mount besides the run's own. They merge by mountPath.
                    items:
                      type: object
                      properties:
                        claimName:
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          type: string
                          description: A PersistentVolumeClaim in the recipe's namespace.
                        mountPath:
                          pattern: ^/
                          type: string
                          description: Where the trainer sees it.
                        readOnly:
                          type: boolean
                          description: 'Whether it is mounted read-only. Default: false.'
                      required:
                      - claimName
                      - mountPath
                  storage:
                    type: object
                    description: Where checkpoints and logs go.
                    properties:
                      claimName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: An existing claim that all pods can mount. Without it a claim is made, which
                          outlives the recipe. Editing it copies the run's folder to that claim.
                      path:
                        minLength: 1
                        type: string
                        description: 'The run''s folder on the volume. Default: `<namespace>/<name>`. On a claim
                          that the profile names, it must begin with the namespace.'
                      size:
                        maxLength: 64
                        pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$
                        type: string
                        description: 'The size of the claim to make. Raising it expands the claim, with no restart.
                          Default: room for the checkpoints kept and one being written.'
                      storageClassName:
                        type: string
                        description: 'The class of the claim to make. Default: the cluster''s.'
                      accessMode:
                        enum:
                        - ReadWriteMany
                        - ReadWriteOnce
                        type: string
                        description: 'The mode of the claim to make. Default: ReadWriteOnce for one node, ReadWriteMany
                          for more.'
                  objectStore:
                    type: object
                    description: Access to the buckets that the recipe's URLs name.
                    properties:
                      secretName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: 'A Secret in the recipe''s namespace, whose keys become variables of the run''s
                          pods, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Default: the pod''s cloud identity.'
                      endpoint:
                        maxLength: 2048
                        pattern: ^https?://\S+$
                        type: string
                        description: 'The server of `s3://` URLs, as https://minio.example.com:9000. Default: AWS_ENDPOINT_URL,
                          or AWS.'
                      region:
                        maxLength: 64
                        pattern: ^[-A-Za-z0-9_]+$
                        type: string
                        description: 'The region of `s3://` URLs. Default: AWS_REGION, or us-east-1.'
                  scheduling:
                    type: object
                    description: How the pods are made.
                    properties:
                      backend:
                        type: string
                        enum:
                        - auto
                        - jobset
                        - pytorchjob
                        - job
                        - trainjob
                        description: 'The kind of workload. `auto` takes JobSet if it is installed, else PyTorchJob,
                          else a plain Job, and passes over a kind that the cluster''s Kueue does not manage. `trainjob`
                          is for Kubeflow Trainer 2. Default: auto.'
                      placer:
                        type: string
                        enum:
                        - auto
                        - kubetron
                        - kueue
                        - volcano
                        - kai
                        - scheduler
                        description: 'Who admits the pods and chooses their nodes. `auto` is `kueue`, `volcano`
                          or `kai` for a recipe that has that one''s queue label, `kueue` in a namespace with a
                          default queue, and else `kubetron`. `scheduler` holds no pod back, as autoscaled pools
                          need. Default: auto.'
                      queue:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: 'The queue of Kueue, Volcano or KAI, for a recipe without that placer''s queue
                          label. Default: Volcano''s or KAI''s default queue.'
                      kaiTopology:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: The Topology of KAI that has the profile's levels. Without it KAI is told of
                          no preference, and of `keepWithin` under the profile's name.
                      keepWithin:
                        type: object
                        description: Hard limits, as levels of the profile's topology. The run waits until they
                          can be met.
                        properties:
                          tensor:
                            minLength: 1
                            type: string
                            description: 'The level that no tensor-parallel group may leave: one of the profile''s
                              topology, `node`, or `cluster`, which lifts a profile''s limit.'
                          context:
                            minLength: 1
                            type: string
                            description: The same, for context-parallel groups.
                          expert:
                            minLength: 1
                            type: string
                            description: The same, for expert-parallel groups.
                          data:
                            minLength: 1
                            type: string
                            description: The same, for the groups that exchange gradients.
                          pipeline:
                            minLength: 1
                            type: string
                            description: The same, for pipelines.
                          all:
                            minLength: 1
                            type: string
                            description: The same, for the whole run.
                  recovery:
                    type: object
                    description: What happens after a fault.
                    properties:
                      maxRestarts:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 'Restarts allowed since the last new checkpoint. Evictions and lost pods are
                          free. Default: 3.'
                      stallSeconds:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'How long training may go without a micro-batch''s pass before the workers
                          are restarted. Default: 600.'
                      nodeLossSeconds:
                        maximum: 86400
                        minimum: 5
                        type: integer
                        description: 'How long a node or pod may be silent before its pod is replaced. Default:
                          60.'
                      gangSeconds:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'How long some pods may hold their devices while others are missing. Then all
                          queue again. Default: 900.'
                      onDivergence:
                        enum:
                        - fail
                        - ignore
                        type: string
                        description: What to do about a loss that rises far and stays there. `fail`, the default,
                          ends the run, and the next attempt starts from the last checkpoint before the rise. `ignore`
                          trains on.
                      deadlines:
                        type: object
                        description: The seconds that each activity other than a step may take before the workers
                          count as stalled.
                        properties:
                          start:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'From the start of the workers until they have found each other. The first
                              step may take as long. Default: 1800.'
                          download:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'Fetching the weights of `initFrom`, and each wait for a hub or a store
                              that is busy or unreachable. Default: 14400.'
                          data:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'Tokenizing and indexing the data. Default: 86400.'
                          load:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'Building the model and loading a checkpoint. Default: 3600.'
                          evaluation:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'One micro-batch of an evaluation. Default: 3600.'
                          save:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'One save, also one that is written beside training. Default: 3600.'
                          export:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'The export. Default: 14400.'
                  stages:
                    type: object
                    description: The CPU pods that prepare the data and write the export. Editing it restarts no
                      training.
                    properties:
                      nodeSelector:
                        type: object
                        description: 'The labels of their nodes. Default: the podTemplate''s conditions on nodes,
                          less those on GPUs.'
                        additionalProperties:
                          type: string
                      tolerations:
                        maxItems: 64
                        type: array
                        description: 'Their tolerations. Default: none, or the training pods'' if no node has room
                          without them.'
                        items:
                          type: object
                          properties:
                            key:
                              type: string
                              description: 'The taint''s key. Default: any.'
                            operator:
                              enum:
                              - Equal
                              - Exists
                              type: string
                              description: 'Whether its value must be `value`. Default: Equal.'
                            value:
                              type: string
                              description: The taint's value.
                            effect:
                              enum:
                              - NoSchedule
                              - PreferNoSchedule
                              - NoExecute
                              type: string
                              description: 'The taint''s effect. Default: any.'
                      queue:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: 'Their LocalQueue of Kueue. Default: none, or the run''s if Kueue admits every
                          Job.'
                      prepare:
                        type: object
                        description: The pods that download, tokenize and check the data before the run queues for
                          its devices.
                        properties:
                          separate:
                            type: boolean
                            description: 'False leaves the stage''s work to the training pods, which hold their
                              devices meanwhile. Default: true.'
                          cpu:
                            maximum: 1024
                            minimum: 0.001
                            type: number
                            description: 'The cores that each pod requests. Default: 3 to prepare and 1 to export,
                              or 0.1 with `device: cpu`.'
                          memory:
                            maxLength: 32
                            pattern: ^[1-9][0-9]*(\.[0-9]+)?([MGT]i?)$
                            type: string
                            description: 'The memory that each pod requests, such as 16Gi. Default: by the cores,
                              or by the largest tensor.'
                          maxPods:
                            maximum: 32
                            minimum: 1
                            type: integer
                            description: 'The most pods that tokenize at once. A small corpus takes fewer, and a
                              ReadWriteOnce claim one. Default: 32.'
                      export:
                        type: object
                        description: The pod that writes the export after the devices are given back.
                        properties:
                          separate:
                            type: boolean
                            description: 'False leaves the stage''s work to the training pods, which hold their
                              devices meanwhile. Default: true.'
                          cpu:
                            maximum: 1024
                            minimum: 0.001
                            type: number
                            description: 'The cores that each pod requests. Default: 3 to prepare and 1 to export,
                              or 0.1 with `device: cpu`.'
                          memory:
                            maxLength: 32
                            pattern: ^[1-9][0-9]*(\.[0-9]+)?([MGT]i?)$
                            type: string
                            description: 'The memory that each pod requests, such as 16Gi. Default: by the cores,
                              or by the largest tensor.'
                  podTemplate:
                    type: object
                    description: A strategic merge over Kubetron's pod, whose container is named `trainer`.
                    x-kubernetes-preserve-unknown-fields: true
                  resources:
                    type: object
                    description: What this cluster's nodes have.
                    properties:
                      device:
                        enum:
                        - gpu
                        - cpu
                        - A100
                        - H100
                        - H200
                        - B200
                        - GB200
                        - GB300
                        type: string
                        description: As in a recipe.
                      devicesPerNode:
                        maximum: 128
                        minimum: 1
                        type: integer
                        description: The GPUs in one of this cluster's nodes. A preset's nodes are rescaled to keep
                          its GPU count.
                      resourceName:
                        minLength: 1
                        type: string
                        description: As in a recipe.
                  data:
                    type: object
                    description: Where this cluster's runs share their tokenized data.
                    properties:
                      cache:
                        type: object
                        description: As in a recipe.
                        properties:
                          claimName:
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            type: string
                            description: A PersistentVolumeClaim in the recipe's namespace, which every pod of those
                              runs can mount. It has no effect outside a cluster.
                          path:
                            minLength: 1
                            type: string
                            description: A folder, for `kubetron run` and Slurm. It has no effect on a cluster.
              namespaces:
                minItems: 1
                type: array
                description: 'The namespaces that may use it, where `*` matches any text. They may then use only
                  the profiles that name them. Default: all that no profile names.'
                items:
                  pattern: ^[-a-z0-9*]+$
                  type: string
              allowed:
                type: object
                description: What a recipe may choose besides the `defaults`. A list that is left out limits nothing,
                  except that a profile with no `namespaces` then has the list of the profile `default`.
                properties:
                  priorityClasses:
                    type: array
                    description: The classes that `podTemplate.spec.priorityClassName`, or a queue's priority label,
                      may name. `*` matches any text.
                    items:
                      minLength: 1
                      type: string
                  placers:
                    type: array
                    description: The placers that a recipe may have, by name or by `auto`.
                    items:
                      enum:
                      - kubetron
                      - kueue
                      - volcano
                      - kai
                      - scheduler
                      type: string
                  images:
                    type: array
                    description: The images of the trainer and of the containers in `podTemplate`. `*` matches any
                      text, as in `registry.example.com/*`.
                    items:
                      minLength: 1
                      type: string
                  podTemplate:
                    type: array
                    description: The fields of `podTemplate` that a recipe may set, each with all that is in it,
                      such as `spec.tolerations` or `spec.containers.resources`.
                    items:
                      pattern: ^(metadata|spec)(\.[-A-Za-z0-9_/]+)*$
                      type: string
