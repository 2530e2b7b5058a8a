"""The process that `kubetron export` starts.

Megatron is imported only once it has been told that there is no GPU.
"""

from kubetron_trainer import quiet
from kubetron_trainer.device import stay_on_cpu

if __name__ == "__main__":
    quiet.hide_noise()
    stay_on_cpu()

    from kubetron_trainer.export.command import main

    main()
