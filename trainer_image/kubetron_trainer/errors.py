"""The error by which any part of the trainer names the cause of a failure."""

from kubetron.report import Cause


class TrainingError(Exception):
    """A failure whose cause is known. The message names what to change."""

    def __init__(self, cause: Cause, message: str, *, is_final: bool = False) -> None:
        """`is_final` says that a retry cannot mend this one, though others of its cause are retried."""
        super().__init__(message)
        self.cause, self.is_final = cause, is_final

    @property
    def is_refusal(self) -> bool:
        """Whether another try would end in the same way."""
        return self.is_final or not self.cause.is_retried

    def __reduce__(self) -> tuple[object, ...]:
        """So that one can come back from a pool's process."""
        return TrainingError, (self.cause, str(self)), {"is_final": self.is_final}
