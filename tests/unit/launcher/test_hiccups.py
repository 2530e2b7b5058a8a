import errno
from unittest.mock import Mock

import pytest

from kubetron_trainer.storage.atomic import retry_transient


def test_a_stale_handle_is_tried_again_and_a_full_volume_is_not():
    assert retry_transient(Mock(side_effect=[OSError(errno.ESTALE, "stale"), 7])) == 7
    with pytest.raises(OSError, match="full"):
        retry_transient(Mock(side_effect=[OSError(errno.ENOSPC, "full"), 7]))
