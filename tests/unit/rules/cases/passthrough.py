from tests.support.recipes import on, tiny

ON_GPU = tiny(resources={"device": "gpu"})


def passing(section, name, value, problem, base=None, **others):
    spec = (base or tiny()) | {"megatron": {section: {name: value} | others}}
    return spec, f"spec.megatron.{section}.{name}: {problem}"


CASES = [
    passing("ddp", "bucketSize", 9, "Megatron has no such field; did you mean bucket_size?"),
    passing("ddp", "hysteresis", 9, "Megatron has no such field; move it to megatron.optimizer"),
    passing("transformer", "num_layers", 9, "model.layers decides it"),
    passing("transformer", "add_bias_linear", True, "model.family decides it"),
    passing("ddp", "average_in_collective", True, "it cannot be set: gradients are summed"),
    passing("ddp", "num_distributed_optimizer_instances", 2, "it cannot be set: Kubetron does not make"),
    passing(
        "optimizer", "optimizer", "sgd", "it cannot be set: Kubetron's checkpoints hold the state of Adam"
    ),
    passing("transformer", "no_sync_func", "f", "it cannot be set: it takes a Python object"),
    passing("transformer", "delay_wgrad_compute", True, "it cannot be set: Kubetron's loop does not run"),
    passing("transformer", "use_mup", True, "it cannot be set: Kubetron's layers"),
    passing("transformer", "bias_dropout_fusion", 1, "1 is not allowed; it should be true or false"),
    passing("transformer", "softmax_scale", "big", "'big' is not allowed; it should be a number above 0"),
    passing("ddp", "bucket_size", 0, "0 is not allowed; it should be a whole number above 0"),
    passing(
        "optimizer", "exp_avg_dtype", "float16", "'float16' is not allowed; it should be float32 or bfloat16"
    ),
    passing("transformer", "cp_comm_type", "a2a+p2p", "'a2a+p2p' is not allowed", ON_GPU),
    passing("transformer", "attention_backend", "flash", "the torch kernels do not have attention_backend"),
    passing("ddp", "bucket_size", 9, "it needs communication.overlapGradReduce"),
    passing(
        "transformer",
        "distribute_saved_activations",
        True,
        "it needs parallelism.sequence off",
        on(2, training={"recompute": {"granularity": "full"}}, tensor=2, sequence=True),
    ),
    passing("transformer", "cpu_offloading_num_layers", 4, "4 of the 4 layers", ON_GPU, cpu_offloading=True),
    passing("transformer", "no_rope_freq", [0, 1], "it has 2 entries for 4 layers"),
    passing(
        "transformer",
        "microbatch_group_size_per_vp_stage",
        7,
        "8 microbatches in groups of 7",
        on(2, pipeline=2, virtualPipeline=2),
    ),
]
