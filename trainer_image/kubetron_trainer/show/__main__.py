"""Runs `kubetron data show`. Its arguments are the file of a launch, the count, and the output's format."""

import gc
import json
import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import gettempdir

from kubetron.recipe.launch import Launch
from kubetron_trainer import quiet
from kubetron_trainer.data.prepare import exit_on_errors
from kubetron_trainer.device import stay_on_cpu
from kubetron_trainer.errors import TrainingError


def main() -> None:
    launch, count, output = Launch.parse(Path(sys.argv[1]).read_text("utf-8")), int(sys.argv[2]), sys.argv[3]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    of_stores = (each for each in launch.recipe.env if each.name.startswith(("AWS_", "AZURE_", "GOOGLE_")))
    os.environ |= {each.name: each.value for each in of_stores if each.value}
    os.environ["RANK"] = "0"  # which Megatron asks for
    with exit_on_errors(gettempdir()), redirect_stdout(sys.stderr):  # so that no library's words spoil JSON
        quiet.hide_noise()
        gc.disable()  # imports make many objects and free few
        stay_on_cpu()
        from kubetron_trainer.show import view
        from kubetron_trainer.show.preview import open_preview, pod_hint

        gc.freeze()
        gc.enable()
        try:
            preview = open_preview(launch, count)
        except TrainingError as error:
            sys.exit(view.printable("\n".join([str(error), *pod_hint(launch.recipe, str(error))])))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as under `| head`
    for warning in preview.warnings:
        print(f"warning: {view.printable(warning)}", file=sys.stderr)
    if output == "json":
        print(json.dumps(view.as_json(preview)))
    else:
        view.print_preview(preview)


if __name__ == "__main__":
    main()
