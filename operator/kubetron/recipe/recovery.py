"""How patient a run is with faults."""

from pydantic import Field

from kubetron.recipe.section import Count, CountOrZero, Section


class Deadlines(Section):
    start: Count = 1800
    """From the start of the workers until they have found each other. The first step may take as long."""
    download: Count = 14400
    """Fetching the weights of `initFrom`."""
    data: Count = 86400
    """Tokenizing and indexing the data."""
    load: Count = 3600
    """Building the model and loading a checkpoint."""
    evaluation: Count = 3600
    """One evaluation."""
    save: Count = 3600
    """One save, also one that is written beside training."""
    export: Count = 14400
    """The export."""


class Recovery(Section):
    max_restarts: CountOrZero = 3
    """Restarts allowed since the last new checkpoint. Evictions and lost pods are free."""
    stall_seconds: Count = 600
    """How long training may go without finishing a step before the workers are restarted."""
    node_loss_seconds: int = Field(60, ge=5, le=86400)
    """How long a node or pod may be silent before its pod is replaced."""
    gang_seconds: Count = 900
    """How long some pods may hold their devices while others are missing. Then all queue again."""
    deadlines: Deadlines = Deadlines()
    """The seconds that each activity other than a step may take before the workers count as stalled."""
