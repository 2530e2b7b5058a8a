# Generated from the schema by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingrecipes.kubetron.dev
spec:
  group: kubetron.dev
  scope: Namespaced
  names:
    kind: TrainingRecipe
    listKind: TrainingRecipeList
    plural: trainingrecipes
    singular: trainingrecipe
    shortNames:
    - ktr
    categories:
    - kubetron
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: One training run of a Megatron model.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            type: object
            description: What to train, and how.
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
                      description: Its value, which is written to no file of the run's folder. A token belongs in
                        a Secret.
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
                    description: An existing claim that all pods can mount. Without it a claim is made, which outlives
                      the recipe. Editing it copies the run's folder to that claim.
                  path:
                    minLength: 1
                    type: string
                    description: 'The run''s folder on the volume. Default: `<namespace>/<name>`. On a claim that
                      the profile names, it must begin with the namespace.'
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
                    description: 'Who admits the pods and chooses their nodes. `auto` is `kueue`, `volcano` or `kai`
                      for a recipe that has that one''s queue label, `kueue` in a namespace with a default queue,
                      and else `kubetron`. `scheduler` holds no pod back, as autoscaled pools need. Default: auto.'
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
                    description: The Topology of KAI that has the profile's levels. Without it KAI is told of no
                      preference, and of `keepWithin` under the profile's name.
                  keepWithin:
                    type: object
                    description: Hard limits, as levels of the profile's topology. The run waits until they can
                      be met.
                    properties:
                      tensor:
                        minLength: 1
                        type: string
                        description: 'The level that no tensor-parallel group may leave: one of the profile''s topology,
                          `node`, or `cluster`, which lifts a profile''s limit.'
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
                    description: 'Restarts allowed since the last new checkpoint. Evictions and lost pods are free.
                      Default: 3.'
                  stallSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'How long training may go without a micro-batch''s pass before the workers are
                      restarted. Default: 600.'
                  nodeLossSeconds:
                    maximum: 86400
                    minimum: 5
                    type: integer
                    description: 'How long a node or pod may be silent before its pod is replaced. Default: 60.'
                  gangSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'How long some pods may hold their devices while others are missing. Then all queue
                      again. Default: 900.'
                  onDivergence:
                    enum:
                    - fail
                    - ignore
                    type: string
                    description: What to do about a loss that rises far and stays there. `fail`, the default, ends
                      the run, and the next attempt starts from the last checkpoint before the rise. `ignore` trains
                      on.
                  deadlines:
                    type: object
                    description: The seconds that each activity other than a step may take before the workers count
                      as stalled.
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
                        description: 'Fetching the weights of `initFrom`, and each wait for a hub or a store that
                          is busy or unreachable. Default: 14400.'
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
                description: The CPU pods that prepare the data and write the export. Editing it restarts no training.
                properties:
                  nodeSelector:
                    type: object
                    description: 'The labels of their nodes. Default: the podTemplate''s conditions on nodes, less
                      those on GPUs.'
                    additionalProperties:
                      type: string
                  tolerations:
                    maxItems: 64
                    type: array
                    description: 'Their tolerations. Default: none, or the training pods'' if no node has room without
                      them.'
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
                    description: The pods that download, tokenize and check the data before the run queues for its
                      devices.
                    properties:
                      separate:
                        type: boolean
                        description: 'False leaves the stage''s work to the training pods, which hold their devices
                          meanwhile. Default: true.'
                      cpu:
                        maximum: 1024
                        minimum: 0.001
                        type: number
                        description: 'The cores that each pod requests. Default: 3 to prepare and 1 to export, or
                          0.1 with `device: cpu`.'
                      memory:
                        maxLength: 32
                        pattern: ^[1-9][0-9]*(\.[0-9]+)?([MGT]i?)$
                        type: string
                        description: 'The memory that each pod requests, such as 16Gi. Default: by the cores, or
                          by the largest tensor.'
                      maxPods:
                        maximum: 32
                        minimum: 1
                        type: integer
                        description: 'The most pods that tokenize at once. A small corpus takes fewer, and a ReadWriteOnce
                          claim one. Default: 32.'
                  export:
                    type: object
                    description: The pod that writes the export after the devices are given back.
                    properties:
                      separate:
                        type: boolean
                        description: 'False leaves the stage''s work to the training pods, which hold their devices
                          meanwhile. Default: true.'
                      cpu:
                        maximum: 1024
                        minimum: 0.001
                        type: number
                        description: 'The cores that each pod requests. Default: 3 to prepare and 1 to export, or
                          0.1 with `device: cpu`.'
                      memory:
                        maxLength: 32
                        pattern: ^[1-9][0-9]*(\.[0-9]+)?([MGT]i?)$
                        type: string
                        description: 'The memory that each pod requests, such as 16Gi. Default: by the cores, or
                          by the largest tensor.'
              podTemplate:
                type: object
                description: A strategic merge over Kubetron's pod, whose container is named `trainer`.
                x-kubernetes-preserve-unknown-fields: true
              preset:
                minLength: 1
                type: string
                description: A ready-made recipe to start from; `kubetron presets` lists them. Without one, `model`
                  gives the whole architecture.
              task:
                enum:
                - pretrain
                - finetune
                type: string
                description: '`finetune` takes the preset''s fine-tuning settings, and starts from `initFrom`. Default:
                  pretrain.'
              variant:
                enum:
                - default
                - performance
                - fp8
                type: string
                description: '`performance` adds the preset''s tuned settings in bf16, and `fp8` those in FP8. Either
                  may also change its nodes and its batch. Default: default.'
              profile:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: 'The TrainingProfile that supplies this cluster''s defaults. Default: default.'
              suspend:
                type: boolean
                description: 'True saves a checkpoint and frees the pods; false goes on from there. Default: false.'
              attempt:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: 'Raise it to retry a failed run. Default: 0.'
              after:
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                description: A recipe in the same namespace that must succeed before this one starts. `initFrom.recipe`
                  implies it.
              huggingface:
                type: object
                description: Access to the Hugging Face hub.
                properties:
                  tokenSecretRef:
                    type: object
                    description: The hub token, for gated repositories. Only the trainer's pods read it.
                    properties:
                      name:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: A Secret in the recipe's namespace.
                      key:
                        minLength: 1
                        type: string
                        description: 'The key within it. Default: token.'
              resources:
                type: object
                description: The devices to train on.
                properties:
                  nodes:
                    maximum: 16384
                    minimum: 1
                    type: integer
                    description: 'Pods, each meant for a node of its own. Default: 1.'
                  devicesPerNode:
                    maximum: 128
                    minimum: 1
                    type: integer
                    description: 'Workers in each pod, one for each GPU. Default: 1.'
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
                    description: '`gpu` is any GPU. A GPU model keeps the pods off nodes whose labels, NVIDIA''s
                      or the cloud''s, name another. `cpu` is for trying things out. Default: gpu.'
                  resourceName:
                    minLength: 1
                    type: string
                    description: 'The extended resource to request for each device. Default: nvidia.com/gpu, or
                      none with `cpu`.'
              model:
                type: object
                description: The architecture. It cannot be edited after launch.
                properties:
                  family:
                    enum:
                    - gpt
                    - bert
                    - retro
                    type: string
                    description: '`gpt` is a decoder-only model: Llama, Qwen, Mixtral or DeepSeek. `bert` is an
                      encoder with biases and learned positions. `retro` is a decoder with biases that also reads
                      retrieved text. For those two, layernorm, gelu and tied embeddings are the defaults. Default:
                      gpt.'
                  layers:
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: Transformer layers. In the `retro` family, those of the decoder.
                  hiddenSize:
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    description: The width of the residual stream.
                  ffnHiddenSize:
                    maximum: 4194304
                    minimum: 1
                    type: integer
                    description: The inner width of each feed-forward block.
                  attentionHeads:
                    maximum: 8192
                    minimum: 1
                    type: integer
                    description: Query heads.
                  kvHeads:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Key and value heads. Default: attentionHeads.'
                  headDim:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The width of one head. Default: hiddenSize / attentionHeads.'
                  vocabSize:
                    maximum: 16777216
                    minimum: 1
                    type: integer
                    description: Tokens in the vocabulary, before any padding.
                  tiedEmbeddings:
                    type: boolean
                    description: 'Whether the output layer shares the embedding''s weights. Default: false.'
                  norm:
                    enum:
                    - rmsnorm
                    - layernorm
                    type: string
                    description: 'The normalization. Default: rmsnorm.'
                  normEpsilon:
                    type: number
                    description: 'The normalization''s epsilon. Default: 1e-05.'
                    minimum: 0
                    exclusiveMinimum: true
                  activation:
                    enum:
                    - swiglu
                    - gelu
                    type: string
                    description: 'The feed-forward activation. Default: swiglu.'
                  qkNorm:
                    type: boolean
                    description: 'Whether each head''s queries and keys are normalized, as in Qwen3. With `mla`,
                      where it is the default, the compressed ones are. Default: false.'
                  rope:
                    type: object
                    description: Rotary position embeddings, for the `gpt` and `retro` families.
                    properties:
                      base:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'The base of the rotary frequencies (theta). Default: 10000.'
                      scaling:
                        type: object
                        description: Stretches the positions for a longer context.
                        properties:
                          type:
                            enum:
                            - none
                            - llama3
                            - yarn
                            type: string
                            description: '`llama3` slows the low frequencies as Llama 3.1 does. `yarn` is DeepSeek''s,
                              and goes with `mla`. Default: none.'
                          factor:
                            minimum: 1
                            type: number
                            description: 'How much longer the context is than the one first trained. Default: 8.0.'
                          originalContext:
                            maximum: 2147483647
                            minimum: 1
                            type: integer
                            description: 'The context first trained. Default: 8192 with `llama3`, and 4096 with
                              `yarn`.'
                          mscale:
                            minimum: 0
                            type: number
                            description: 'With `yarn`: how strongly attention is sharpened for the longer context.
                              Default: 1.0.'
                  hiddenDropout:
                    minimum: 0
                    type: number
                    description: 'Dropout on the embedding and on each block''s output. Default: 0.0.'
                    maximum: 1
                    exclusiveMaximum: true
                  attentionDropout:
                    minimum: 0
                    type: number
                    description: 'Dropout on the attention weights. Default: 0.0.'
                    maximum: 1
                    exclusiveMaximum: true
                  initStd:
                    type: number
                    description: 'The standard deviation of the initial weights. Default: 0.02.'
                    minimum: 0
                    exclusiveMinimum: true
                  moe:
                    type: object
                    description: Mixture-of-experts layers. Its four options that only concern speed may be edited
                      after launch.
                    properties:
                      experts:
                        maximum: 65536
                        minimum: 0
                        type: integer
                        description: 'Routed experts in each MoE layer; 0 is a dense model. Default: 0.'
                      topK:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Experts that each token goes to. Default: 2.'
                      ffnHiddenSize:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 'The inner width of an expert. 0 takes model.ffnHiddenSize. Default: 0.'
                      sharedFfnHiddenSize:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 'The inner width of the shared experts together, which see every token; 0 is
                          none. Default: 0.'
                      denseLayers:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 'Layers at the start that have no experts. Default: 0.'
                      score:
                        enum:
                        - softmax
                        - sigmoid
                        type: string
                        description: 'How the router scores the experts. Sigmoid scores are normalized over the
                          chosen ones. Default: softmax.'
                      preSoftmax:
                        type: boolean
                        description: 'Whether the softmax is over all experts, and not only the chosen ones. Default:
                          false.'
                      groups:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Groups of experts, of which the router first picks `groupTopK`; 1 is off.
                          Default: 1.'
                      groupTopK:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Groups that a token''s experts may come from. Default: 1.'
                      topKScale:
                        type: number
                        description: 'A factor on the routed experts'' weights. Default: 1.0.'
                        minimum: 0
                        exclusiveMinimum: true
                      routerInFp32:
                        type: boolean
                        description: 'Whether the router computes in fp32. Default: false.'
                      expertBias:
                        type: boolean
                        description: 'Whether a bias on each expert''s score, nudged at every step, balances the
                          load. Default: false.'
                      biasUpdateRate:
                        type: number
                        description: 'The size of that nudge. Default: 0.001.'
                        minimum: 0
                        exclusiveMinimum: true
                      balancing:
                        enum:
                        - auxLoss
                        - seqAuxLoss
                        - none
                        type: string
                        description: 'An auxiliary loss that balances the load over each micro-batch, or over each
                          sequence. Default: auxLoss.'
                      auxLossScale:
                        minimum: 0
                        type: number
                        description: 'Its weight. Default: 0.01.'
                      zLossScale:
                        minimum: 0
                        type: number
                        description: 'The weight of a loss that keeps the router''s logits small; 0 is off. Default:
                          0.0.'
                      capacityFactor:
                        minimum: 0
                        type: number
                        description: 'An expert drops tokens beyond this multiple of an even share; 0 drops none.
                          Default: 0.0.'
                        maximum: 65536
                      padToCapacity:
                        type: boolean
                        description: 'Whether each expert''s input is padded to that capacity, which makes its shapes
                          static. Default: false.'
                      dispatcher:
                        enum:
                        - alltoall
                        - allgather
                        - flex
                        type: string
                        description: 'How tokens reach their experts. `flex` needs DeepEP in the image. Default:
                          alltoall.'
                      groupedGemm:
                        type: boolean
                        description: 'Whether a rank''s experts run in one kernel. It needs Transformer Engine.
                          Default: false.'
                      permuteFusion:
                        type: boolean
                        description: 'Whether tokens are sorted by a fused kernel. It needs Transformer Engine.
                          Default: false.'
                      sharedExpertOverlap:
                        type: boolean
                        description: 'Whether the shared experts compute while tokens are being dispatched. Default:
                          false.'
                  mla:
                    type: object
                    description: Multi-head latent attention, as in DeepSeek.
                    properties:
                      kvRank:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 'The width that keys and values are compressed to; 0 is ordinary attention.
                          Default: 0.'
                      qRank:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 'The width that queries are compressed to; 0 leaves them whole. Default: 0.'
                      ropeHeadDim:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'The part of a query or key that holds its position, which comes on top of
                          model.headDim. Default: 64.'
                      valueHeadDim:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: 'The width of one head''s values. 0 takes model.headDim. Default: 0.'
                  mtp:
                    type: object
                    description: Multi-token prediction, as in DeepSeek-V3.
                    properties:
                      layers:
                        maximum: 16
                        minimum: 0
                        type: integer
                        description: 'Extra layers, each predicting one token further ahead; 0 is off. Default:
                          0.'
                      lossScale:
                        minimum: 0
                        type: number
                        description: 'The weight of their mean loss. Default: 0.1.'
                  bert:
                    type: object
                    description: For the `bert` family.
                    properties:
                      style:
                        enum:
                        - huggingface
                        - megatron
                        type: string
                        description: '`huggingface` normalizes after the embedding and after each residual, and
                          has token types, a pooler and a sentence-pair loss. `megatron` normalizes before each
                          block, and has the masked-token loss alone. Default: megatron.'
                      maxPositions:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Learned position embeddings, and so the longest sequence. Default: 512.'
                  retro:
                    type: object
                    description: For the `retro` family.
                    properties:
                      chunkSize:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Tokens in a chunk. A neighbor has twice as many: a chunk, and the one that
                          followed it. Default: 64.'
                      neighbors:
                        maximum: 1024
                        minimum: 1
                        type: integer
                        description: 'Neighbors that each chunk reads. Default: 2.'
                      encoderLayers:
                        maximum: 256
                        minimum: 1
                        type: integer
                        description: 'Layers of the neighbors'' encoder, which are as wide as the decoder''s. Default:
                          4.'
                      encoderCrossAttention:
                        maxItems: 256
                        type: array
                        description: 'The encoder''s layers, counted from 0, in which a neighbor attends to the
                          chunk that retrieved it. Unless it is set, layers beyond the last become the last. Default:
                          [3].'
                        items:
                          maximum: 4095
                          minimum: 0
                          type: integer
                      decoderCrossAttention:
                        maxItems: 4096
                        minItems: 1
                        type: array
                        description: 'The decoder''s layers, counted from 0, that attend to the neighbors. The encoder
                          reads the states that enter the first of them. Unless it is set, layers beyond the last
                          become the last. Default: [3, 5].'
                        items:
                          maximum: 4095
                          minimum: 0
                          type: integer
                      rotaryDim:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'The most values of a head that rotary positions turn. Default: 32.'
              initFrom:
                type: object
                description: What to start from in place of random weights. Once the run has a checkpoint, it goes
                  on from that.
                properties:
                  huggingface:
                    minLength: 1
                    type: string
                    description: A hub id, or a folder with config.json and safetensors, which is only read. A folder
                      begins with `/` or `.`; in a pod, a relative one is on the run's own volume.
                  revision:
                    minLength: 1
                    type: string
                    description: 'The hub id''s branch, tag or commit. Default: main. A run keeps the commit that
                      it first found.'
                  checkpoint:
                    minLength: 1
                    type: string
                    description: 'In place of `huggingface`: the folder of another run, of one of its checkpoints
                      or of its export, which is only read. Give a URL, `pvc/CLAIM:PATH`, or any path that a recipe''s
                      status shows. In a pod, another relative path is on the run''s own volume.'
                  recipe:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: 'In place of those: a recipe in the same namespace. This one waits for it to succeed,
                      starts from its last checkpoint, and inherits its model, tokenizer and settings.'
                  step:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'The step of its checkpoint; 0 takes the newest. Default: 0.'
                  load:
                    enum:
                    - weights
                    - optimizer
                    - all
                    type: string
                    description: '`weights` starts at step 0 with a new optimizer. `optimizer` also takes Adam''s
                      state, while the step, the schedule and the data start afresh. `all` takes those too. Default:
                      weights.'
                  strict:
                    type: boolean
                    description: 'Whether another architecture or vocabulary is refused. Otherwise the weights whose
                      names and shapes match are loaded, and a warning names the rest. Default: true.'
              peft:
                type: object
                description: An adapter to train in place of the weights.
                properties:
                  method:
                    enum:
                    - lora
                    - none
                    type: string
                    description: '`lora` freezes the weights of `initFrom`, and trains two thin matrices beside
                      each target. `none` trains every weight. A preset''s fine-tuning takes `lora`. It cannot be
                      edited after launch. Default: none.'
                  rank:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The inner width of the two matrices. It cannot be edited after launch. Default:
                      32.'
                  alpha:
                    type: number
                    description: 'Their product is scaled by alpha / rank. It cannot be edited after launch. Default:
                      32.0.'
                    minimum: 0
                    exclusiveMinimum: true
                  dropout:
                    minimum: 0
                    type: number
                    description: 'Dropout on the adapter''s input. Default: 0.0.'
                    maximum: 1
                    exclusiveMaximum: true
                  targets:
                    minItems: 1
                    type: array
                    description: 'The linear layers to adapt, by Megatron''s names. Default: those of attention,
                      and in a model without experts linear_fc1 and linear_fc2 too. They cannot be edited after
                      launch.'
                    items:
                      enum:
                      - linear_qkv
                      - linear_q_proj
                      - linear_q_down_proj
                      - linear_q_up_proj
                      - linear_kv_down_proj
                      - linear_kv_up_proj
                      - linear_proj
                      - linear_fc1
                      - linear_fc2
                      type: string
              parallelism:
                type: object
                description: How the work is split. Data parallelism takes the devices that are left.
                properties:
                  auto:
                    type: boolean
                    description: 'Whether the planner picks the fastest layout that fits: every size here, training.microBatchSize
                      and training.recompute, where the recipe leaves them out. A launched run keeps its layout
                      while it can. Default: false.'
                  tensor:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Ranks that share each layer''s matrices (TP). Default: 1.'
                  sequence:
                    type: boolean
                    description: 'Whether tensor-parallel ranks also split the norms and dropout by token (SP).
                      Default: false.'
                  pipeline:
                    maximum: 128
                    minimum: 1
                    type: integer
                    description: 'Ranks that the layers are spread over (PP). Default: 1.'
                  virtualPipeline:
                    maximum: 32
                    minimum: 1
                    type: integer
                    description: 'Interleaved chunks of layers on each pipeline rank (VPP); 1 is off. Default: 1.'
                  pipelineLayout:
                    maxLength: 16384
                    minLength: 1
                    type: string
                    description: '`auto` balances the stages, counting the embedding and the loss as a layer each.
                      Otherwise Megatron''s layout string, such as `Et*7|t*8|t*8|t*7L`. Default: auto.'
                  context:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Ranks that share each sequence (CP). Default: 1.'
                  expert:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Ranks that the experts are spread over (EP). They are taken from the same devices
                      as tensor, context and data parallelism, and do not multiply with them. Default: 1.'
                  expertTensor:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Ranks that share each expert''s matrices (ETP). Default: tensor.'
                  fsdp:
                    type: boolean
                    description: 'Whether data-parallel ranks also share the weights and gradients, with Megatron
                      FSDP. It cannot have a pipeline or fp16, and always overlaps its traffic. Default: false.'
              training:
                type: object
                description: The length, batch and precision of training.
                properties:
                  steps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Optimizer steps in all; 0 leaves it to `epochs` or `tokens`. Raising it reopens
                      a finished run. Default: 0.'
                  epochs:
                    maximum: 1000000
                    minimum: 0
                    type: number
                    description: 'In place of `steps`: passes over the training data, such as 3 or 0.5, rounded
                      up to a whole step. Raising it reopens a finished run. Default: 0.'
                  tokens:
                    maximum: 1.0e+18
                    minimum: 1
                    type: number
                    description: 'In place of `steps`: the tokens to train on in all, such as 1.0e12, rounded up
                      to a whole step. With `squad` or `chat`, those of prompts and answers, without padding. Raising
                      it reopens a finished run.'
                  globalBatchSize:
                    maximum: 16777216
                    minimum: 1
                    type: integer
                    description: Sequences in one step, over all devices.
                  microBatchSize:
                    maximum: 65536
                    minimum: 1
                    type: integer
                    description: 'Sequences in one forward pass on one device. Default: 1.'
                  sequenceLength:
                    maximum: 16777216
                    minimum: 1
                    type: integer
                    description: Tokens in a sequence.
                  precision:
                    enum:
                    - bf16
                    - fp16
                    - fp8
                    - fp32
                    type: string
                    description: 'The type of weights and activations. The optimizer keeps fp32 copies. `fp8` is
                      bf16 with matrix products in FP8, and needs Transformer Engine. Default: bf16.'
                  fp8:
                    type: object
                    description: With precision `fp8`.
                    properties:
                      scaling:
                        enum:
                        - delayed
                        - tensorwise
                        - blockwise
                        - mxfp8
                        type: string
                        description: 'Megatron''s FP8 recipe. `mxfp8` needs Blackwell. A run that began with `delayed`
                          keeps it. Default: tensorwise.'
                      format:
                        enum:
                        - hybrid
                        - e4m3
                        type: string
                        description: '`hybrid` uses e4m3 forward and e5m2 for gradients. Default: hybrid.'
                  lossScale:
                    type: object
                    description: 'With precision `fp16`: the dynamic scale that keeps small gradients from vanishing.'
                    properties:
                      initial:
                        type: number
                        description: 'The scale to start from. Default: 4294967296.0.'
                        minimum: 0
                        exclusiveMinimum: true
                      growthInterval:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Steps without an overflow after which it doubles. Default: 1000.'
                      hysteresis:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Overflows after which it halves. Default: 2.'
                      minimum:
                        type: number
                        description: 'The lowest scale. Default: 1.0.'
                        minimum: 0
                        exclusiveMinimum: true
                  kernels:
                    enum:
                    - auto
                    - transformerEngine
                    - torch
                    type: string
                    description: '`auto` takes Transformer Engine on a GPU where it is installed, and plain torch
                      otherwise. Default: auto.'
                  recompute:
                    type: object
                    description: Trades computation for activation memory.
                    properties:
                      granularity:
                        enum:
                        - none
                        - selective
                        - full
                        type: string
                        description: 'What the backward pass computes again in place of keeping it. Default: none.'
                      modules:
                        minItems: 1
                        type: array
                        description: 'With `selective`: the modules to recompute. Default: core_attn.'
                        items:
                          enum:
                          - core_attn
                          - layernorm
                          - mlp
                          - moe
                          - moe_act
                          - shared_experts
                          - mla_up_proj
                          type: string
                      method:
                        enum:
                        - uniform
                        - block
                        type: string
                        description: 'With `full`: `uniform` recomputes all layers, in groups of `layers`; `block`
                          only the first `layers` of each stage. Default: uniform.'
                      layers:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'With `full`: the layer count for `method`. Default: 1.'
                  checkNan:
                    type: boolean
                    description: 'Whether a loss or gradient that is not finite fails the run. Otherwise an update
                      from such gradients is skipped, with a warning. fp16 always skips. 20 skips in a row, at its
                      lowest scale, fail the run. Default: true.'
                  gcEverySteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Steps between garbage collections, which all ranks then make together; 0 leaves
                      it to Python. Default: 0.'
                  seed:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Decides the initial weights, the order of the data and dropout. Default: 1234.'
              optimizer:
                type: object
                description: AdamW's settings.
                properties:
                  lr:
                    type: number
                    description: 'The peak learning rate of AdamW. Default: 0.0003.'
                    minimum: 0
                    exclusiveMinimum: true
                  beta1:
                    minimum: 0
                    type: number
                    description: 'The decay of Adam''s first moment. Default: 0.9.'
                    maximum: 1
                    exclusiveMaximum: true
                  beta2:
                    minimum: 0
                    type: number
                    description: 'The decay of Adam''s second moment. Default: 0.95.'
                    maximum: 1
                    exclusiveMaximum: true
                  epsilon:
                    type: number
                    description: 'Adam''s epsilon. Default: 1e-08.'
                    minimum: 0
                    exclusiveMinimum: true
                  weightDecay:
                    minimum: 0
                    type: number
                    description: 'Decoupled weight decay. Norms and biases get none. Default: 0.1.'
                  clipGrad:
                    minimum: 0
                    type: number
                    description: 'The largest gradient norm; 0 is off. Default: 1.0.'
                  distributed:
                    type: boolean
                    description: 'Whether data-parallel ranks share the optimizer''s state. Default: true.'
                  precisionAware:
                    type: boolean
                    description: 'Whether gradients and Adam''s moments are kept in bf16, to save memory. It needs
                      the distributed optimizer and Transformer Engine, and turns communication.gradReduceInFp32
                      off unless that is set. Default: false.'
              schedule:
                type: object
                description: The learning rate over time.
                properties:
                  type:
                    enum:
                    - cosine
                    - linear
                    - constant
                    - wsd
                    type: string
                    description: 'How the rate falls after the warm-up. `wsd` holds it, then falls linearly over
                      `cooldownSteps`. Default: cosine.'
                  warmupSteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Steps over which the rate rises from 0. Default: 0.'
                  decaySteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'The step at which the rate reaches its minimum. 0 takes the run''s steps less
                      constantSteps; a run that is extended keeps the value that it had. Default: 0.'
                  constantSteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Steps at the minimum rate that end the run, when decaySteps is 0. Default: 0.'
                  cooldownSteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'With `wsd`: the length of the fall. 0 takes a tenth of decaySteps. Default: 0.'
                  minLrRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: 'The minimum rate, as a share of optimizer.lr. Default: 0.1.'
              communication:
                type: object
                description: How data-parallel ranks exchange gradients and weights.
                properties:
                  gradReduceInFp32:
                    type: boolean
                    description: 'Whether gradients are accumulated and reduced in fp32. Default: true.'
                  overlapGradReduce:
                    type: boolean
                    description: 'Whether gradients are reduced during the backward pass. Default: false.'
                  overlapParamGather:
                    type: boolean
                    description: 'Whether the distributed optimizer gathers weights during the forward pass. Default:
                      false.'
                  alignParamGather:
                    type: boolean
                    description: 'Whether all pipeline ranks gather at the same time. It needs overlapParamGather
                      and an interleaved pipeline. Default: false.'
                  tensorOverlap:
                    type: boolean
                    description: 'Whether tensor-parallel traffic overlaps the matrix products. It needs sequence
                      parallelism and Transformer Engine. Default: false.'
                  tensorOverlapTuning:
                    maxItems: 6
                    type: array
                    description: 'With `tensorOverlap`: the products that do not keep Transformer Engine''s settings
                      for Userbuffers.'
                    items:
                      type: object
                      properties:
                        product:
                          enum:
                          - qkv_dgrad
                          - qkv_wgrad
                          - fc1_dgrad
                          - fc1_wgrad
                          - proj_fprop
                          - fc2_fprop
                          type: string
                          description: 'Transformer Engine''s name for the product: its linear layer, and its pass.'
                        multiprocessors:
                          maximum: 32
                          minimum: 0
                          type: integer
                          description: How many run the collective, in pairs; Transformer Engine's default is 16.
                            With `proj_fprop` and `fc2_fprop`, 0 sends the pieces round a ring by the GPU's copy
                            engines instead.
                      required:
                      - product
                      - multiprocessors
                  expertOverlap:
                    type: boolean
                    description: 'Whether one micro-batch''s tokens travel to and from their experts while another
                      is computed. It needs expert parallelism, and a pipeline must be interleaved. Default: false.'
                  deferEmbeddingGrad:
                    type: boolean
                    description: 'Whether the output layer''s weight gradient waits for the pipeline''s flush. It
                      needs a pipeline, no overlapGradReduce, and Transformer Engine. Default: false.'
                  deferLimit:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'The most microbatches to defer it for; 0 is all. Default: 0.'
              evaluation:
                type: object
                description: When to measure the validation loss.
                properties:
                  everySteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Steps between evaluations on the validation split, with one more at the last step;
                      0 is off. Default: 0.'
                  batches:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Global batches in one evaluation. With `squad` or `chat` data it ends sooner if
                      the examples do. Default: 32.'
                  testBatches:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Global batches of the test split to evaluate once training has ended; 0 is off.
                      Default: 0.'
              logging:
                type: object
                description: What to record, and how often.
                properties:
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Steps between lines of metrics.jsonl. The last step is always logged. Default:
                      1.'
                  tensorboard:
                    type: boolean
                    description: 'Whether the metrics also go to the run''s tensorboard/ folder. Default: true.'
              data:
                type: object
                description: What to train on.
                properties:
                  format:
                    enum:
                    - mock
                    - text
                    - indexed
                    - squad
                    - chat
                    - retro
                    type: string
                    description: '`mock` is made-up tokens, for trying a layout. `text` is plain text, JSON or tables,
                      tokenized once and cached. `indexed` is Megatron''s .bin and .idx files, which are only read.
                      `squad` is questions on passages, from the hub if no source is given, and `chat` is conversations.
                      With those two, only the answers are learned. `retro` is text with the neighbors of its chunks.
                      Default: mock.'
                  sources:
                    maxItems: 10000
                    type: array
                    description: Where the data is. `split` divides each source.
                    items:
                      type: object
                      properties:
                        path:
                          minLength: 1
                          type: string
                          description: 'A file, a folder or a glob, as the trainer sees it or at an s3://, gs://,
                            az:// or hf://datasets/ URL. With `indexed`: the prefix of a .bin and .idx pair, or
                            either file. With `retro`, unless `retroIndex` is set: a folder that `kubetron data
                            retro-index` wrote.'
                        sample:
                          type: string
                          description: 'In place of `path`: `pydoc` is the text of Python''s language reference,
                            which every image has.'
                          enum:
                          - pydoc
                        weight:
                          type: number
                          description: This source's share of the samples. With no weights, sources count by their
                            size.
                          minimum: 0
                          exclusiveMinimum: true
                        knnMap:
                          minLength: 1
                          type: string
                          description: 'With `retro`, where `path` is the prefix of a NeMo 1 data set: the file
                            of its KNN map.'
                        retrievalSet:
                          minLength: 1
                          type: string
                          description: 'Beside `knnMap`: the prefix of the retrieval data set that the map points
                            into.'
                  train:
                    maxItems: 10000
                    type: array
                    description: 'In place of `sources` and `split`: the sources to train on.'
                    items:
                      type: object
                      properties:
                        path:
                          minLength: 1
                          type: string
                          description: 'A file, a folder or a glob, as the trainer sees it or at an s3://, gs://,
                            az:// or hf://datasets/ URL. With `indexed`: the prefix of a .bin and .idx pair, or
                            either file. With `retro`, unless `retroIndex` is set: a folder that `kubetron data
                            retro-index` wrote.'
                        sample:
                          type: string
                          description: 'In place of `path`: `pydoc` is the text of Python''s language reference,
                            which every image has.'
                          enum:
                          - pydoc
                        weight:
                          type: number
                          description: This source's share of the samples. With no weights, sources count by their
                            size.
                          minimum: 0
                          exclusiveMinimum: true
                        knnMap:
                          minLength: 1
                          type: string
                          description: 'With `retro`, where `path` is the prefix of a NeMo 1 data set: the file
                            of its KNN map.'
                        retrievalSet:
                          minLength: 1
                          type: string
                          description: 'Beside `knnMap`: the prefix of the retrieval data set that the map points
                            into.'
                  validation:
                    maxItems: 10000
                    type: array
                    description: 'Beside `train`: the sources to evaluate on.'
                    items:
                      type: object
                      properties:
                        path:
                          minLength: 1
                          type: string
                          description: 'A file, a folder or a glob, as the trainer sees it or at an s3://, gs://,
                            az:// or hf://datasets/ URL. With `indexed`: the prefix of a .bin and .idx pair, or
                            either file. With `retro`, unless `retroIndex` is set: a folder that `kubetron data
                            retro-index` wrote.'
                        sample:
                          type: string
                          description: 'In place of `path`: `pydoc` is the text of Python''s language reference,
                            which every image has.'
                          enum:
                          - pydoc
                        weight:
                          type: number
                          description: This source's share of the samples. With no weights, sources count by their
                            size.
                          minimum: 0
                          exclusiveMinimum: true
                        knnMap:
                          minLength: 1
                          type: string
                          description: 'With `retro`, where `path` is the prefix of a NeMo 1 data set: the file
                            of its KNN map.'
                        retrievalSet:
                          minLength: 1
                          type: string
                          description: 'Beside `knnMap`: the prefix of the retrieval data set that the map points
                            into.'
                  test:
                    maxItems: 10000
                    type: array
                    description: 'Beside `train`: the sources to evaluate on once training has ended.'
                    items:
                      type: object
                      properties:
                        path:
                          minLength: 1
                          type: string
                          description: 'A file, a folder or a glob, as the trainer sees it or at an s3://, gs://,
                            az:// or hf://datasets/ URL. With `indexed`: the prefix of a .bin and .idx pair, or
                            either file. With `retro`, unless `retroIndex` is set: a folder that `kubetron data
                            retro-index` wrote.'
                        sample:
                          type: string
                          description: 'In place of `path`: `pydoc` is the text of Python''s language reference,
                            which every image has.'
                          enum:
                          - pydoc
                        weight:
                          type: number
                          description: This source's share of the samples. With no weights, sources count by their
                            size.
                          minimum: 0
                          exclusiveMinimum: true
                        knnMap:
                          minLength: 1
                          type: string
                          description: 'With `retro`, where `path` is the prefix of a NeMo 1 data set: the file
                            of its KNN map.'
                        retrievalSet:
                          minLength: 1
                          type: string
                          description: 'Beside `knnMap`: the prefix of the retrieval data set that the map points
                            into.'
                  blendFile:
                    minLength: 1
                    type: string
                    description: 'In place of `sources`: a file of paths, each perhaps after its weight. A .json
                      file has such a list for each of train, valid and test, and also takes the place of `split`.'
                  revision:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Set or raise it to go on with files that you have changed on purpose. Otherwise
                      a file that changes, or is added to a source or removed from it, stops the run.
                  textField:
                    minLength: 1
                    type: string
                    description: 'The key or column that holds the text of a record. Default: text.'
                  split:
                    maxItems: 3
                    minItems: 3
                    type: array
                    description: 'The shares of each source for training, validation and test. Training also has
                      the share of a split that `evaluation` does not read. Default: [98, 1, 1].'
                    items:
                      minimum: 0
                      type: number
                  packing:
                    type: boolean
                    description: 'With `squad` or `chat`: whether a sequence holds as many examples as fit, and
                      not one. No example attends to another. Default: false.'
                  documentMask:
                    type: boolean
                    description: 'With `text`, `indexed` or `mock`, for a decoder: whether attention stays within
                      a document, and does not reach those before it in the sequence. It changes no sample. Default:
                      false.'
                  chatTemplate:
                    minLength: 1
                    type: string
                    description: 'With `chat`: the path of a Jinja file, in place of the tokenizer''s templates.
                      An export gets it too.'
                  chatTemplateArguments:
                    type: object
                    description: 'With `chat`: variables of the template, as {enable_thinking: false}. They are
                      defaults, for a record''s `chat_template_kwargs` and for the requests that an export serves.'
                    x-kubernetes-preserve-unknown-fields: true
                  tokenizer:
                    type: object
                    description: 'Turns text into tokens. Default: that of initFrom.huggingface. It cannot be edited
                      after launch.'
                    properties:
                      type:
                        enum:
                        - none
                        - bytes
                        - huggingface
                        - gpt2
                        - wordpiece
                        type: string
                        description: '`huggingface` is transformers'' AutoTokenizer. `gpt2` reads vocab.json and
                          merges.txt, and `wordpiece` vocab.txt. `bytes` needs no files and has 257 tokens. `none`
                          is for mock, indexed and retro data. Default: none.'
                      path:
                        minLength: 1
                        type: string
                        description: 'Where those files are: a hub id, or the path or URL of a folder or of the
                          first of them.'
                      lowercase:
                        type: boolean
                        description: 'With `wordpiece`: whether text loses its capitals and accents. Default: if
                          the vocabulary has no capitals.'
                      documentStart:
                        minLength: 1
                        type: string
                        description: 'The token that opens a document, as the vocabulary spells it, or `bos`, `eos`
                          or `none`. Default: as the base model was trained.'
                      documentEnd:
                        minLength: 1
                        type: string
                        description: 'The token that ends a document, in the same way. Default: as the base model
                          was trained.'
                  retroIndex:
                    type: object
                    description: 'With `retro`: the sources are text, and the run indexes each of them on the CPU.'
                    properties:
                      encoder:
                        minLength: 1
                        type: string
                        description: The hub id or folder of a sentence-transformers model.
                      neighbors:
                        maximum: 256
                        minimum: 1
                        type: integer
                        description: 'Stored for each chunk. Default: 8, or twice model.retro.neighbors if that
                          is more.'
                      search:
                        enum:
                        - auto
                        - exact
                        - approximate
                        type: string
                        description: '`auto` is exact up to 32,768 chunks. Default: auto.'
                      probes:
                        maximum: 4096
                        minimum: 1
                        type: integer
                        description: 'The lists that an approximate search reads for each chunk. Default: 32.'
                  cache:
                    type: object
                    description: 'Where runs share their tokenized data. Default: the claim of storage.claimName,
                      if that is set.'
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
              checkpoint:
                type: object
                description: When to save, and what to keep.
                properties:
                  everySteps:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'Steps between saves; 0 is off. The last step is always saved. Default: 0.'
                  everyMinutes:
                    minimum: 0
                    type: number
                    description: 'Minutes from the end of a save to the next; 0 is off. They are stretched if saving
                      would take more than 3% of the time. Default: 15.'
                  keepLast:
                    description: 'How many checkpoints to keep, or `all`. Default: 2.'
                    x-kubernetes-int-or-string: true
                  keepBest:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: 'How many checkpoints with the lowest `monitor` to keep as well. An evaluation
                      that ranks among them is saved. Default: 0.'
                  monitor:
                    enum:
                    - validationLoss
                    - trainLoss
                    type: string
                    description: 'What makes a checkpoint one of the best. Default: validationLoss.'
                  async:
                    type: boolean
                    description: 'Whether training goes on while a checkpoint is written. Default: true.'
                  resume:
                    enum:
                    - auto
                    - never
                    - required
                    type: string
                    description: 'What to do about an earlier run''s checkpoints in the folder: `auto` goes on from
                      the newest, `never` refuses to start if there is one, `required` refuses to start if there
                      is none. Default: auto.'
                  copyTo:
                    maxLength: 900
                    minLength: 1
                    type: string
                    description: A folder in an object store, as `s3://BUCKET/KEY`, `gs://` or `az://`, to which
                      checkpoints and the export are copied in the background. A run whose own folder has no checkpoint
                      goes on from that copy.
                  keepCopies:
                    description: How many checkpoints to keep in `copyTo`, beside the best and the newest healthy
                      one. By default it is `all`.
                    x-kubernetes-int-or-string: true
              export:
                type: object
                description: What to write for serving once training ends.
                properties:
                  format:
                    enum:
                    - none
                    - huggingface
                    type: string
                    description: '`huggingface` writes safetensors, config and tokenizer to `export/` in the run''s
                      folder. Default: none.'
                  lora:
                    enum:
                    - merged
                    - adapter
                    type: string
                    description: '`merged` is a whole model. `adapter` is the adapter alone, in PEFT''s format.
                      Default: merged.'
                  from:
                    enum:
                    - last
                    - best
                    type: string
                    description: 'The checkpoint to export. `best` has the lowest checkpoint.monitor, and needs
                      checkpoint.keepBest. Default: last.'
                  precision:
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                    description: 'The type of the weights. `auto` is the one that they were trained in. Default:
                      auto.'
                  shardSizeMiB:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The largest file, unless one tensor is larger. An exporting worker holds one file
                      in memory. Default: 2048.'
              checks:
                type: object
                description: How strict admission is.
                properties:
                  memory:
                    enum:
                    - refuse
                    - warn
                    type: string
                    description: 'What becomes of a recipe that clearly cannot fit its GPU. Default: refuse.'
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: 'How long the run may hold its devices. Then it saves and fails, until this is raised.
                  0 is no limit. Default: 0.'
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: 'How long after it succeeds or fails the recipe is deleted, with its pods. The run''s
                  folder and its claim stay. Default: never.'
              megatron:
                type: object
                description: Any other setting, by Megatron's own name.
                properties:
                  transformer:
                    type: object
                    description: Fields of TransformerConfig.
                    x-kubernetes-preserve-unknown-fields: true
                  ddp:
                    type: object
                    description: Fields of DistributedDataParallelConfig.
                    x-kubernetes-preserve-unknown-fields: true
                  optimizer:
                    type: object
                    description: Fields of OptimizerConfig.
                    x-kubernetes-preserve-unknown-fields: true
                  dataset:
                    type: object
                    description: Fields of the data set's configuration.
                    x-kubernetes-preserve-unknown-fields: true
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                description: 'The generation of the spec that this describes. Default: 0.'
              phase:
                enum:
                - Pending
                - Preparing
                - Queued
                - Starting
                - Running
                - Recovering
                - Exporting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: 'The conditions in one word. Default: Pending.'
              reason:
                type: string
                description: The message in one word. The failures page has an entry for each.
              message:
                type: string
                description: What is happening, or what is in the way.
              conditions:
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
                description: Validated, Prepared, Scheduled, Running, Trained, Exported, EditPending, Suspended,
                  Succeeded and Failed.
                items:
                  type: object
                  properties:
                    type:
                      enum:
                      - Validated
                      - Prepared
                      - Scheduled
                      - Running
                      - Trained
                      - Exported
                      - EditPending
                      - Suspended
                      - Succeeded
                      - Failed
                      type: string
                      description: What the condition is about.
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                      description: Whether it holds.
                    reason:
                      type: string
                      description: Why, in one word. The failures page has an entry for each.
                    message:
                      type: string
                      description: Why, in full.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When `status` last changed.
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that it describes.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
              continuation:
                type: string
                description: 'If the run went on from an earlier recipe''s checkpoint: the step, that recipe, and
                  what differs.'
              warnings:
                type: array
                description: What deserves a look but does not stop the run.
                items:
                  type: string
              plan:
                type: object
                description: What the recipe amounts to.
                properties:
                  parameters:
                    type: integer
                    description: The model's parameters.
                  layout:
                    type: string
                    description: The parallel sizes, such as `tp8 pp8 vp2 cp4 dp2`.
                  gpus:
                    type: integer
                    description: The GPUs that the training pods request in all.
                  peakMemoryGiB:
                    type: number
                    description: What the fullest device is predicted to allocate.
                  stepSeconds:
                    type: number
                    description: The predicted time of a step. A run on the CPU has none.
                  tokensPerSecond:
                    type: number
                    description: The predicted throughput, over all devices.
                  mfu:
                    type: number
                    description: The predicted share of the GPUs' peak FLOPs that goes to the model.
                  gpu:
                    type: string
                    description: The GPU model that those three are for.
                  hash:
                    type: string
                    description: The hash of the resolved recipe that this describes.
              launch:
                type: object
                description: The frozen recipe that is in force.
                properties:
                  hash:
                    type: string
                    description: The hash of the resolved recipe, which ends the name of the ConfigMap that holds
                      it.
                  specDigest:
                    type: string
                    description: The hash of the latest spec that resolves to it.
              planned:
                type: object
                description: 'Until there is a launch: the image, device and claim that it will have.'
                properties:
                  image:
                    type: string
                    description: The trainer's image.
                  device:
                    type: string
                    description: As `resources.device`.
                  resourceName:
                    type: string
                    description: As `resources.resourceName`.
                  storage:
                    type: object
                    description: As `storage`, with its defaults.
                    additionalProperties:
                      type: string
              trainedLaunch:
                type: string
                description: The hash of the earlier launch that trained the newest checkpoint, until the one in
                  force has saved.
              stages:
                type: object
                description: The work of CPU pods before and after training. Absent for a run that has none.
                properties:
                  prepare:
                    type: object
                    description: Downloading, tokenizing and checking the data.
                    properties:
                      state:
                        enum:
                        - Waiting
                        - Running
                        - Succeeded
                        - Skipped
                        - Failed
                        type: string
                        description: '`Skipped` leaves its work to the training pods.'
                      reason:
                        type: string
                        description: Why, in one word.
                      message:
                        type: string
                        description: What it does, waits for or has made.
                      digest:
                        type: string
                        description: The hash of what preparing depends on. While it stays the same, the stage is
                          not repeated.
                      job:
                        type: string
                        description: Its latest Job.
                      pods:
                        type: integer
                        description: The pods of that Job, once the first has asked for more.
                      doneBytes:
                        type: integer
                        description: Of the text that it has tokenized, or the files that it has written.
                      totalBytes:
                        type: integer
                        description: The same, in all.
                      progressTime:
                        format: date-time
                        type: string
                        description: When those two were last refreshed.
                      startTime:
                        format: date-time
                        type: string
                        description: When it began, or began to wait for its pod.
                      completionTime:
                        format: date-time
                        type: string
                        description: When it ended.
                  train:
                    type: object
                    description: Set once the last step is saved, if an export follows. `progress` has the steps.
                    properties:
                      state:
                        enum:
                        - Waiting
                        - Running
                        - Succeeded
                        - Skipped
                        - Failed
                        type: string
                        description: '`Skipped` leaves its work to the training pods.'
                      reason:
                        type: string
                        description: Why, in one word.
                      message:
                        type: string
                        description: What it does, waits for or has made.
                      digest:
                        type: string
                        description: The hash of what preparing depends on. While it stays the same, the stage is
                          not repeated.
                      job:
                        type: string
                        description: Its latest Job.
                      pods:
                        type: integer
                        description: The pods of that Job, once the first has asked for more.
                      doneBytes:
                        type: integer
                        description: Of the text that it has tokenized, or the files that it has written.
                      totalBytes:
                        type: integer
                        description: The same, in all.
                      progressTime:
                        format: date-time
                        type: string
                        description: When those two were last refreshed.
                      startTime:
                        format: date-time
                        type: string
                        description: When it began, or began to wait for its pod.
                      completionTime:
                        format: date-time
                        type: string
                        description: When it ended.
                  export:
                    type: object
                    description: Writing the export.
                    properties:
                      state:
                        enum:
                        - Waiting
                        - Running
                        - Succeeded
                        - Skipped
                        - Failed
                        type: string
                        description: '`Skipped` leaves its work to the training pods.'
                      reason:
                        type: string
                        description: Why, in one word.
                      message:
                        type: string
                        description: What it does, waits for or has made.
                      digest:
                        type: string
                        description: The hash of what preparing depends on. While it stays the same, the stage is
                          not repeated.
                      job:
                        type: string
                        description: Its latest Job.
                      pods:
                        type: integer
                        description: The pods of that Job, once the first has asked for more.
                      doneBytes:
                        type: integer
                        description: Of the text that it has tokenized, or the files that it has written.
                      totalBytes:
                        type: integer
                        description: The same, in all.
                      progressTime:
                        format: date-time
                        type: string
                        description: When those two were last refreshed.
                      startTime:
                        format: date-time
                        type: string
                        description: When it began, or began to wait for its pod.
                      completionTime:
                        format: date-time
                        type: string
                        description: When it ended.
                  upload:
                    type: object
                    description: Finishing `checkpoint.copyTo`, while the run is suspended or after it has failed.
                    properties:
                      state:
                        enum:
                        - Waiting
                        - Running
                        - Succeeded
                        - Skipped
                        - Failed
                        type: string
                        description: '`Skipped` leaves its work to the training pods.'
                      reason:
                        type: string
                        description: Why, in one word.
                      message:
                        type: string
                        description: What it does, waits for or has made.
                      digest:
                        type: string
                        description: The hash of what preparing depends on. While it stays the same, the stage is
                          not repeated.
                      job:
                        type: string
                        description: Its latest Job.
                      pods:
                        type: integer
                        description: The pods of that Job, once the first has asked for more.
                      doneBytes:
                        type: integer
                        description: Of the text that it has tokenized, or the files that it has written.
                      totalBytes:
                        type: integer
                        description: The same, in all.
                      progressTime:
                        format: date-time
                        type: string
                        description: When those two were last refreshed.
                      startTime:
                        format: date-time
                        type: string
                        description: When it began, or began to wait for its pod.
                      completionTime:
                        format: date-time
                        type: string
                        description: When it ended.
                  edit:
                    type: object
                    description: Preparing the data of an edit, while the run trains on as it was.
                    properties:
                      state:
                        enum:
                        - Waiting
                        - Running
                        - Succeeded
                        - Skipped
                        - Failed
                        type: string
                        description: '`Skipped` leaves its work to the training pods.'
                      reason:
                        type: string
                        description: Why, in one word.
                      message:
                        type: string
                        description: What it does, waits for or has made.
                      digest:
                        type: string
                        description: The hash of what preparing depends on. While it stays the same, the stage is
                          not repeated.
                      job:
                        type: string
                        description: Its latest Job.
                      pods:
                        type: integer
                        description: The pods of that Job, once the first has asked for more.
                      doneBytes:
                        type: integer
                        description: Of the text that it has tokenized, or the files that it has written.
                      totalBytes:
                        type: integer
                        description: The same, in all.
                      progressTime:
                        format: date-time
                        type: string
                        description: When those two were last refreshed.
                      startTime:
                        format: date-time
                        type: string
                        description: When it began, or began to wait for its pod.
                      completionTime:
                        format: date-time
                        type: string
                        description: When it ended.
              workload:
                type: object
                description: What keeps the pods alive.
                properties:
                  kind:
                    type: string
                    description: JobSet, PyTorchJob, TrainJob or Job.
                  name:
                    type: string
                    description: Its name, which is also its pods' `kubetron.dev/recipe` label.
              folder:
                type: object
                description: The run's folder, which is one recipe's for as long as that recipe exists.
                properties:
                  claimName:
                    type: string
                    description: The claim that holds it.
                  path:
                    type: string
                    description: Its path on that claim.
                  owner:
                    type: string
                    description: The recipe that it belongs to. If that is another one, this one does not start.
                  location:
                    type: string
                    description: The claim and the path as `pvc/CLAIM:PATH`, for `kubetron cp` and initFrom.checkpoint.
              queue:
                type: object
                description: Its place in line while it waits, or that its nodes are borrowed.
                properties:
                  position:
                    type: integer
                    description: Its number among the runs that wait for the same nodes. The first is 1.
                  expectedStartTime:
                    format: date-time
                    type: string
                    description: When it should start, by the time left of the runs ahead of it. Absent where that
                      is unknown.
                  borrowing:
                    type: boolean
                    description: Whether it runs on nodes that it gives back when a run ahead of it can start.
                  preemption:
                    type: string
                    description: Why it had to give up its nodes, until it has others.
              movingFrom:
                type: string
                description: The claim that holds the run's folder, until that has been copied to the one in `folder`.
              placement:
                type: object
                description: How far the groups of each dimension are spread, from where the pods really are.
                additionalProperties:
                  type: object
                  properties:
                    widest:
                      type: string
                      description: 'The narrowest level that holds each of the groups: `node`, one of the topology,
                        or `cluster`.'
                    splitGroups:
                      type: integer
                      description: Groups that leave a domain of the narrowest level that the nodes are labeled
                        with, or else a node.
              progress:
                type: object
                description: How far training has come. It is refreshed every 30 seconds.
                properties:
                  step:
                    type: integer
                    description: The last step done.
                  steps:
                    type: integer
                    description: Steps in all.
                  loss:
                    type: number
                    description: The training loss at that step.
                  validationLoss:
                    type: number
                    description: The latest validation loss.
                  testLoss:
                    type: number
                    description: The loss on the test split, once training has ended.
                  tokensPerSecond:
                    type: number
                    description: Recent throughput, over all devices.
                  stepSeconds:
                    type: number
                    description: The mean time of recent steps.
                  secondsSinceStep:
                    type: integer
                    description: 'Only in a long step or evaluation, once a minute while micro-batches pass: the
                      time since `step`.'
                  peakMemoryGiB:
                    type: number
                    description: The most that any device has allocated since the workers started. On the CPU, the
                      most that any worker has had resident.
                  gpu:
                    type: string
                    description: Rank 0's GPU, as its driver names it.
                  mfu:
                    type: number
                    description: The model's FLOPs at that throughput, as a share of the GPUs' peak. It needs a
                      GPU that the planner knows.
                  eta:
                    format: date-time
                    type: string
                    description: When training should end, at the recent pace.
                  lossCurve:
                    type: string
                    description: Up to 64 samples of the training loss over the whole run, as `step:loss` with spaces
                      between.
              progressTime:
                format: date-time
                type: string
                description: When `progress` was last refreshed.
              checkpoint:
                type: object
                description: The newest whole checkpoint.
                properties:
                  step:
                    type: integer
                    description: The step that it holds.
                  path:
                    type: string
                    description: Its folder, as the trainer sees it.
                  location:
                    type: string
                    description: 'In a status: that folder as `pvc/CLAIM:PATH`, for `kubetron cp` and initFrom.checkpoint.'
                  time:
                    format: date-time
                    type: string
                    description: When it was complete.
                  trainedSeconds:
                    type: number
                    description: 'The time that its steps took. Default: 0.'
              export:
                type: object
                description: The exported model.
                properties:
                  path:
                    type: string
                    description: Its folder, as the trainer sees it.
                  location:
                    type: string
                    description: That folder as `pvc/CLAIM:PATH`, for `kubetron cp` and initFrom.checkpoint.
              copy:
                type: object
                description: The run's copy in `checkpoint.copyTo`.
                properties:
                  url:
                    type: string
                    description: Where the copy is.
                  step:
                    type: integer
                    description: The step of its newest checkpoint, which a run that loses its volume goes on from.
                  time:
                    format: date-time
                    type: string
                    description: When that checkpoint was saved.
                  export:
                    type: string
                    description: The URL of the export, once it has been copied.
                  pendingSince:
                    format: date-time
                    type: string
                    description: Since when the copy has lacked the newest checkpoint, or the export.
                  error:
                    type: string
                    description: Why the last try failed. Training goes on, and so do the tries.
              restarts:
                type: object
                description: Faults so far.
                properties:
                  count:
                    type: integer
                    description: 'How often the workers have been restarted after a fault. Default: 0.'
                  byCause:
                    type: object
                    description: The same count, for each cause.
                    additionalProperties:
                      type: integer
                  lostSteps:
                    type: integer
                    description: 'Steps that were made and had to be made again. Default: 0.'
                  last:
                    type: object
                    description: The latest fault, whether or not a restart followed.
                    properties:
                      cause:
                        enum:
                        - WorkerError
                        - WorkerKilled
                        - Stalled
                        - ContainerCrashed
                        - PodLost
                        - NodeLost
                        - Interrupted
                        - OutOfMemory
                        - NonFiniteLoss
                        - Diverged
                        - BadData
                        - BadConfiguration
                        - DownloadFailed
                        - NoDevice
                        - StorageError
                        - DamagedCheckpoint
                        - FolderMismatch
                        - DeadlineExceeded
                        type: string
                        description: The kind of fault.
                      message:
                        type: string
                        description: The error.
                      rank:
                        type: integer
                        description: The rank that failed first.
                      node:
                        type: string
                        description: The node that it ran on.
                      time:
                        format: date-time
                        type: string
                        description: When it happened.
              goodput:
                type: number
                description: The share of the time holding devices that went into steps that were kept.
              tenure:
                type: object
                description: The run's hold on its devices.
                properties:
                  seconds:
                    type: integer
                    description: 'For how long pods held nodes, up to `since`. Default: 0.'
                  since:
                    format: date-time
                    type: string
                    description: Since when they do now.
                  attempt:
                    type: integer
                    description: 'The attempt that activeDeadlineSeconds is counted for. Default: 0.'
                  earlierAttemptsSeconds:
                    type: integer
                    description: 'The time held before that attempt. Default: 0.'
                  incompleteSince:
                    format: date-time
                    type: string
                    description: Since when some pods are missing, for recovery.gangSeconds.
                  release:
                    type: object
                    description: Set from when the run gives up its nodes for want of some pods, until it trains.
                    properties:
                      message:
                        type: string
                        description: What was missing.
                      workload:
                        type: string
                        description: The UID of the workload that was given up.
                      retryTime:
                        format: date-time
                        type: string
                        description: When the run queues again.
                      failures:
                        type: integer
                        description: 'How often in a row it had nodes and could not start on them. Each doubles
                          the pause. Default: 0.'
                      queuedTime:
                        format: date-time
                        type: string
                        description: Since the last such failure, this and not its age is its place in the queue.
              avoidedNodes:
                type: array
                description: Nodes that the run keeps off while it has a choice.
                items:
                  type: object
                  properties:
                    name:
                      type: string
                      description: The node.
                    reason:
                      enum:
                      - NodeLost
                      - NodeRefused
                      - RepeatedFaults
                      type: string
                      description: '`RepeatedFaults` lasts as long as the run, the others for ten minutes.'
                    message:
                      type: string
                      description: What happened.
                    time:
                      format: date-time
                      type: string
                      description: When it was noticed.
                  required:
                  - name
                  - reason
                  - message
                  - time
              crashedPods:
                type: array
                description: The crashes that count towards recovery.maxRestarts and whose pods are gone.
                items:
                  type: object
                  properties:
                    index:
                      type: integer
                      description: The pods' index.
                    count:
                      type: integer
                      description: Since the last checkpoint or edit.
                    uid:
                      type: string
                      description: The last of those pods.
                    time:
                      format: date-time
                      type: string
                      description: When it crashed.
                  required:
                  - index
                  - count
                  - uid
                  - time
            description: What the operator has observed.
        required:
        - spec
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Step
      type: integer
      jsonPath: .status.progress.step
    - name: Loss
      type: number
      jsonPath: .status.progress.loss
    - name: Restarts
      type: integer
      jsonPath: .status.restarts.count
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: GPUs
      type: integer
      jsonPath: .status.plan.gpus
    - name: Reason
      type: string
      jsonPath: .status.reason
    - name: Layout
      type: string
      jsonPath: .status.plan.layout
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
