"""A decoder's micro-batches, with the bounds of their documents where `data.documentMask` is set."""

import torch
import torch.nn.functional as F

from kubetron_trainer.data.loader import FixedLengthCollator, MicroBatch, ToDevice
from kubetron_trainer.data.types import Sample


class GptCollator(FixedLengthCollator):
    """Adds `document_bounds`, on the host: 0 and then each document's end, in whole rows laid end to end."""

    def stage_needs_data(self) -> bool:
        return self.recipe.data.document_mask or super().stage_needs_data()

    def micro_batches(self, collated: list[Sample], to_device: ToDevice) -> list[MicroBatch]:
        batches = super().micro_batches(collated, to_device)
        if self.recipe.data.document_mask:
            positions = collated[0]["position_ids"].view(len(batches), -1)
            for batch, is_bound in zip(batches, F.pad(positions, (0, 1)) == 0, strict=True):
                batch["document_bounds"] = torch.nonzero(is_bound).flatten()
        return batches
