"""The stages of `kubetron doctor` in one pod. The cheap ones come first, and each needs those before.

Whatever has workers runs under the real launcher, in a folder of its own on the volume.
"""

import asyncio
import json
import multiprocessing
import os
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kubetron.measurements import STAGE_SECONDS, MachineFacts, RankFacts, TrialResult, VolumeFacts, as_line
from kubetron.recipe.launch import Launch
from kubetron.recipe.schema.runtime import Resources
from kubetron.recipe.schema.spec import Recipe
from kubetron.report import Cause, Outcome, Report
from kubetron_trainer.doctor.machine import inspect_machine
from kubetron_trainer.doctor.peers import PEERS_PORT, Peers, StageError
from kubetron_trainer.doctor.trials import Trial, small_recipe, trials_for
from kubetron_trainer.doctor.volume import VolumeTrial
from kubetron_trainer.launcher.agent.standby import StandbyPool
from kubetron_trainer.launcher.config import TRAINING_MODULE, LauncherConfig
from kubetron_trainer.launcher.run import run_launcher
from kubetron_trainer.storage.run_dir import RunDir

PROBE_MODULE = "kubetron_trainer.doctor.probe"
KILLED_MODULE = "kubetron_trainer.doctor.killed_worker"
LAUNCHER_PORT = PEERS_PORT + 1  # not the usual one, where the operator would take a trial for the run
CPU_WORKERS = 2  # in each pod


class Examination:
    """One pod's part in all the stages. The first pod prints what all have measured."""

    def __init__(self, config: LauncherConfig, *, every_gpu: bool) -> None:
        self._config, self._every_gpu = config, every_gpu
        self._peers = Peers(config, lambda nodes: self._print(joined=nodes))

    def run(self) -> None:
        try:
            resources, has_transformer_engine = self._inspect_machines()
            if self._try_volume():
                self._probe(resources)
                self._train(resources, has_transformer_engine=has_transformer_engine)
            self._peers.exchange()  # a pod that is done removes the folder
        except StageError as error:
            self._print(error=str(error))
        except Exception as error:
            traceback.print_exc()
            self._print(error=(why := f"on {self._config.node}: {error!r}"))
            self._peers.give_up(why)

    def _print(self, **fields: Any) -> None:
        if self._config.index == 0:
            print(as_line(**fields), flush=True)

    def _inspect_machines(self) -> tuple[Resources, bool]:
        """Returns the devices of the later stages, and whether they can run Transformer Engine."""
        self._print(stage="looking at the machines")
        asked = self._config.launch.recipe.resources
        mine = inspect_machine(self._config.node, wants_gpus=asked.on_gpu)
        machines = list(map(MachineFacts.model_validate, self._peers.exchange(mine.to_json())))
        gpus = max(1, mine.usable_gpus) if self._every_gpu else asked.devices_per_node
        on_gpu = all(machine.usable_gpus >= gpus for machine in machines)
        is_local = not self._config.is_pod
        self._print(
            machines=machines, device=asked.device, devices_per_node=gpus, on_gpu=on_gpu, is_local=is_local
        )
        device = {"device": "gpu", "devicesPerNode": gpus}
        device = device if on_gpu else {"device": "cpu", "devicesPerNode": CPU_WORKERS}
        has_transformer_engine = all("transformer-engine" in machine.versions for machine in machines)
        return Resources.model_validate(device | {"nodes": asked.nodes}), on_gpu and has_transformer_engine

    def _try_volume(self) -> bool:
        """Returns whether launchers can work there."""
        self._print(stage="trying the volume")
        mine = VolumeTrial(self._config.run_dir.path / "volume", self._peers).run()
        volume = list(map(VolumeFacts.model_validate, self._peers.exchange(mine.to_json())))
        self._print(volume=volume)
        return all(facts.problems.keys() <= {"flock"} for facts in volume)

    def _probe(self, resources: Resources) -> None:
        self._print(stage="measuring the devices and the network")
        recipe = small_recipe(resources, self._config.launch.recipe.recovery, {})
        config = self._config_of("probe", recipe)
        StandbyPool(config)  # the first pool decides what CPU workers have imported: all of the trainer
        if error := _failure_of(self._launch(replace(config, training_module=PROBE_MODULE))):
            raise StageError(error)
        paths = [config.run_dir.path / f"rank-{rank}.json" for rank in config.ranks]
        mine = [json.loads(path.read_bytes()) | {"node": config.node} for path in paths]
        self._print(ranks=[RankFacts(**rank) for pod in self._peers.exchange(mine) for rank in pod])

    def _train(self, resources: Resources, *, has_transformer_engine: bool) -> None:
        results: list[TrialResult] = []
        for trial in trials_for(resources.devices, has_transformer_engine=has_transformer_engine):
            self._print(stage=f"training the small model: {trial.name}")
            recipe = small_recipe(resources, self._config.launch.recipe.recovery, trial.changes)
            config = self._config_of(f"trial-{len(results)}", recipe)
            module = KILLED_MODULE if trial.kind == "resume" else TRAINING_MODULE
            report = self._launch(replace(config, training_module=module))
            results.append(_result_of(trial, report, config.run_dir))
            self._print(trials=results)
            fault = report.restarts.last
            if results[0].error or (results[-1].error and fault and fault.cause is Cause.STALLED):
                return  # there is nothing to compare with, or each further run would wait as long

    def _config_of(self, folder: str, recipe: Recipe) -> LauncherConfig:
        config = self._config
        return replace(
            config,
            launch=Launch.as_given(recipe, uid=config.identity.uid),
            run_dir=RunDir(config.run_dir.path / folder),
            agent_count=recipe.resources.nodes,
            leader_port=LAUNCHER_PORT if config.is_pod else 0,
            report_port=LAUNCHER_PORT,
            termination_log=Path(os.devnull),
        )

    def _launch(self, config: LauncherConfig) -> Report:
        """Runs this pod's launcher, if the run has ranks here. Returns the result, once all have ended."""
        if config.index < config.agent_count:
            with suppress(TimeoutError):
                asyncio.run(asyncio.wait_for(run_launcher(config, StandbyPool(config)), STAGE_SECONDS))
            for worker in multiprocessing.active_children():  # those on standby
                worker.kill()
        result = config.run_dir.read_result(config.identity) if config.index == 0 else None
        if not (found := self._peers.exchange(result and result.to_json())[0]):
            raise StageError(f"the launchers have left no result on the volume in {STAGE_SECONDS} s")
        return Report.model_validate(found)


def _failure_of(report: Report) -> str | None:
    fault = report.restarts.last
    return f"{fault.cause}: {fault}" if fault and report.outcome is Outcome.FAILED else None


def _result_of(trial: Trial, report: Report, run_dir: RunDir) -> TrialResult:
    steps = {}
    with suppress(OSError, ValueError):  # only the first pod is sure to see them
        steps = {line["step"]: line for line in map(json.loads, run_dir.metrics.read_bytes().splitlines())}
    return TrialResult(
        kind=trial.kind,
        name=trial.name,
        error=_failure_of(report),
        losses=[line["loss"] for line in steps.values() if "loss" in line],
        grad_norms=[line["gradNorm"] for line in steps.values() if "gradNorm" in line],
        restarts=report.restarts.count,
        lost_steps=report.restarts.lost_steps,
    )
