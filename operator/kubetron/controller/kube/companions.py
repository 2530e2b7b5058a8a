"""Makes and deletes a workload's companions: objects of add-ons' kinds, such as a PodGroup.

They come before the workload, so it cannot own them. The recipe does, and the operator deletes them once no
pod is left, since one that stayed would hold a share of its queue. They are never edited: each workload gets
new ones.
"""

from collections.abc import Iterable

from kubetron.controller.kube.client import Api, ApiError
from kubetron.manifests import names
from kubetron.manifests.kinds import COMPANIONS, Kind
from kubetron.objects.status import Reason, RefusedError
from kubetron.recipe.base import Json
from kubetron.recipe.launch import Owner


class CompanionIndex:
    """Which recipes have companions. Only the operator makes them, so it lists each namespace once."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._listed: set[str] = set()
        self._held: dict[str, set[tuple[Kind, str]]] = {}  # kinds and names, by the recipe's UID

    def expect(self, owner: Owner, objects: Iterable[Json]) -> None:
        """Notes the companions among objects that are about to be made."""
        for body in objects:
            if (kind := Kind.of(body)) in COMPANIONS:
                self._held.setdefault(owner.uid, set()).add((kind, body["metadata"]["name"]))

    def forget(self, recipe_uid: str) -> None:
        self._held.pop(recipe_uid, None)

    async def of(self, owner: Owner) -> set[tuple[Kind, str]]:
        """The kind and name of each companion that the recipe may have."""
        if owner.namespace not in self._listed:
            for kind in COMPANIONS:
                await self._list(kind, owner.namespace)
            self._listed.add(owner.namespace)
        return set(self._held.get(owner.uid, ()))

    async def delete(self, owner: Owner, *, keeps_workload: bool = False) -> bool:
        """Deletes the recipe's companions. Returns whether all have gone, which a finalizer can delay."""
        have_gone = True
        for kind, name in await self.of(owner):
            if keeps_workload and COMPANIONS[kind].is_part_of_workload:
                continue
            if (body := await self._get(owner, kind, name)) and "deletionTimestamp" not in body["metadata"]:
                await self._api.delete(kind, owner.namespace, name, body["metadata"]["uid"])
                body = await self._get(owner, kind, name)
            if body:
                have_gone = False
            else:
                self._held.get(owner.uid, set()).discard((kind, name))
        return have_gone

    async def _get(self, owner: Owner, kind: Kind, name: str) -> Json | None:
        body = await self._api.get(kind, owner.namespace, name)
        return body if body and names.recipe_uid_of(body) == owner.uid else None

    async def _list(self, kind: Kind, namespace: str) -> None:
        try:
            async for body in self._api.list(kind, namespace, labelSelector=names.UID_LABEL):
                metadata = body["metadata"]
                self._held.setdefault(metadata["labels"][names.UID_LABEL], set()).add(
                    (kind, metadata["name"])
                )
        except ApiError as error:
            if not error.is_refusal:  # as it is where the kind is not served
                raise


async def require_served(api: Api, objects: Iterable[Json], reason: Reason) -> None:
    """Raises RefusedError with that reason if the cluster lacks the kind of a companion among the objects."""
    for kind in dict.fromkeys(map(Kind.of, objects)):
        if kind in COMPANIONS and not await api.serves(kind):
            advice = COMPANIONS[kind].advice
            raise RefusedError(reason, f"the cluster has no {kind.name} of {kind.api_version}; {advice}")


def workload_parts(made: Iterable[Json]) -> list[Json]:
    """Owner references to those of the stored objects that are part of a workload.

    A recipe that is deleted in the foreground, as Argo CD does, then loses its workload before them. Kubeflow
    Trainer refuses every change to a TrainJob whose runtime has gone, the removal of a finalizer too.
    """
    return [
        {"apiVersion": kind.api_version, "kind": kind.name, "blockOwnerDeletion": True}
        | {key: body["metadata"][key] for key in ("name", "uid")}
        for body in made
        if (kind := Kind.of(body)) in COMPANIONS and COMPANIONS[kind].is_part_of_workload
    ]
