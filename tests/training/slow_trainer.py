"""The real trainer, for real launchers, with slow layers. `SCRIPT` gives the seconds of each pass of one."""

import json
import os
import time
from unittest.mock import patch

from kubetron_trainer import worker
from kubetron_trainer.preload import warm_up
from kubetron_trainer.worker import record_collectives

__all__ = ["record_collectives", "train", "warm_up"]


def train(ctx, channel):
    from megatron.core.transformer.transformer_block import TransformerBlock

    seconds, forward = json.loads(os.environ["SCRIPT"]), TransformerBlock.forward

    def slow(*args, **kwargs):
        time.sleep(seconds)
        output = forward(*args, **kwargs)
        if output.requires_grad:
            output.register_hook(lambda _: time.sleep(seconds))
        return output

    patch.object(TransformerBlock, "forward", slow).start()
    return worker.train(ctx, channel)
