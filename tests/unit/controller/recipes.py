"""The operator's checks, its cache and its decision, over an API server that is a few dictionaries."""

import asyncio
from dataclasses import replace
from datetime import timedelta
from itertools import count

from kubetron.controller.kube.cache import Cache
from kubetron.controller.launches import LaunchStore
from kubetron.controller.policy.decide import decide
from kubetron.controller.policy.observation import Action, Observation
from kubetron.controller.policy.permission import with_limits
from kubetron.manifests import kinds, names
from kubetron.objects.pod import Pod
from kubetron.objects.recipe import RecipeResource, Workload
from kubetron.objects.status import Status
from kubetron.recipe.launch import Owner
from kubetron.recipe.merge import merge
from kubetron.report import Activity, Fault, Progress, Report, Restarts, SavedCheckpoint
from tests.support.recipes import tiny
from tests.unit.controller.runs import START


def uid_of(body):
    return body["metadata"]["labels"][names.UID_LABEL]


class Objects:
    """Profiles and ConfigMaps. Every call lets other tasks run, as a real one does."""

    def __init__(self, profiles):
        self.profiles, self.config_maps = profiles, {}

    async def serves(self, kind):
        return kind == kinds.JOB

    async def get(self, kind, namespace, name):
        await asyncio.sleep(0)
        return self.config_maps.get((namespace, name))

    async def create(self, body, dry_run=False):
        await asyncio.sleep(0)
        if not dry_run:
            self.config_maps[body["metadata"]["namespace"], body["metadata"]["name"]] = body
        return body

    async def list(self, kind, namespace=None, labelSelector=""):  # noqa: N803
        for name, spec in self.profiles.items() if kind == kinds.PROFILE else []:
            yield {"metadata": {"name": name}, "spec": spec}
        uid = labelSelector.split(",")[0].partition("=")[2]
        for body in list(self.config_maps.values()) if kind == kinds.CONFIG_MAP else []:
            if uid_of(body) == uid and body["metadata"]["labels"][names.LAUNCH_LABEL] not in labelSelector:
                yield body | {"metadata": body["metadata"] | {"uid": ""}}

    async def delete(self, kind, namespace, name, uid):
        del self.config_maps[namespace, name]


class Operator:
    """`store` and `edit` are what a user does while the webhook is away, and `ask` is the webhook."""

    def __init__(self, **profiles):
        self.api, self.recipes, self.now = Objects({"default": {}} | profiles), {}, START
        self.woken, self._uids, self.obstacle = [], count(), None
        self.restart()

    def restart(self):
        self.cache = Cache()
        self.cache.folders.on_vacated = self.woken.append
        self.cache.folders.clock = lambda: self.now.timestamp()
        self.launches = LaunchStore(self.api, self.cache)
        for resource in self.recipes.values():
            self.cache.put_recipe(resource)
        for name, spec in self.api.profiles.items():
            self.set_profile(name, spec)

    def set_profile(self, name, spec):
        self.api.profiles[name] = spec
        self.cache.profiles.set("", name, spec)
        self.cache.put_profile(name, spec)

    async def gate(self, resource, frozen, wanted):
        return self.obstacle

    def put(self, resource):
        self.recipes[resource.owner.name] = resource
        self.cache.put_recipe(resource)

    def changed(self, name, namespace="team", **sections):
        if before := self.recipes.get(name):
            return replace(before, spec=merge(before.spec, sections), generation=before.generation + 1)
        owner = Owner(name=name, namespace=namespace, uid=f"uid-{next(self._uids)}")
        spec = merge(tiny(scheduling={"placer": "scheduler"}), sections)
        return RecipeResource(owner, "1", 1, spec, Status(), self.now)

    def store(self, name, **sections):
        self.put(self.changed(name, **sections))

    def edit(self, name, **sections):
        self.store(name, **sections)
        return self.reconcile(name)

    def ask(self, name, **sections):
        """The refusal's message, or None."""
        found = asyncio.run(LaunchStore(self.api, self.cache).check(self.changed(name, **sections)))
        return found.refusal and found.refusal.message

    def delete(self, name):
        uid, stored = self.recipes.pop(name).owner.uid, self.api.config_maps
        self.api.config_maps = {key: body for key, body in stored.items() if uid != uid_of(body)}
        self.cache.drop_recipe(uid)

    def status(self, name):
        return self.recipes[name].status

    def reconcile(self, name, **facts):
        return asyncio.run(self.reconciling(name, **facts))

    async def reconciling(self, name, **facts):
        resource = self.recipes[name]
        found = await self.launches.check_and_freeze(resource, self.gate, facts.get("leader_report"))
        decision = decide(with_limits(Observation(resource, found, self.now, **facts), self.api.profiles))
        await asyncio.sleep(0)
        self.put(replace(resource, status=decision.status))
        if decision.status.launch != resource.status.launch:
            return await self.reconciling(name, **facts)
        if decision.action is Action.START:
            await self.launches.start(found.in_force, [], resource.status)
        return decision

    def train(self, name, step, saved=None, cause=None, **fields):
        """Has the run's pod report that step, a minute later."""
        self.now += timedelta(minutes=1)
        if self.status(name).launch is None:
            self.reconcile(name)
        launch = asyncio.run(self.launches.check(self.recipes[name], self.gate)).in_force
        report = {
            "identity": launch.identity,
            "activity": Activity.TRAINING,
            "progress": step and Progress(step=step, steps=launch.recipe.training.steps or 100),
            "checkpoint": saved and SavedCheckpoint(step=saved, path=f"/runs/step-{saved}", time=self.now),
            "restarts": Restarts(last=cause and Fault(cause=cause, message="it broke", time=self.now)),
            "kept_seconds": step or 0,
        }
        uid = launch.owner.uid
        return self.reconcile(
            name,
            workload=Workload("w", uid, launch.hash, START, route="scheduler"),
            pods=(Pod("p", "u", uid, launch.hash, 0, START, "n0", running_since=START),),
            leader_report=Report(**report | fields),
        )
