import time


def wait_for(look, seconds=60, interval=0.25, describe=lambda: ""):
    """What `look` returns, once that is truthy."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s\n{describe()}"
        time.sleep(interval)
    return found
