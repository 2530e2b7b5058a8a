"""A shared file system fails now and then, for a moment. That must not end a run."""

import errno
import time
from collections.abc import Callable

PASSING_ERRORS = {errno.ESTALE, errno.EIO, errno.EAGAIN, errno.ETIMEDOUT, errno.ENOTCONN}
PAUSES_SECONDS = (0.1, 0.5, 1, 2, 4)


def despite_hiccups[**P, T](action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    for pause in PAUSES_SECONDS:
        try:
            return action(*args, **kwargs)
        except OSError as error:
            if error.errno not in PASSING_ERRORS:
                raise
            time.sleep(pause)
    return action(*args, **kwargs)
