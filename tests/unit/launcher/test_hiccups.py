import errno
from unittest.mock import Mock

import pytest

from kubetron_trainer.storage.atomic import despite_hiccups


def test_a_stale_handle_is_tried_again_and_a_full_volume_is_not():
    assert despite_hiccups(Mock(side_effect=[OSError(errno.ESTALE, "stale"), 7])) == 7
    with pytest.raises(OSError, match="full"):
        despite_hiccups(Mock(side_effect=[OSError(errno.ENOSPC, "full"), 7]))
