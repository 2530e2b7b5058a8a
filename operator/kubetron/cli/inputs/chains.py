"""Resolves `after` and `initFrom.recipe` among the recipes of the files that a command is given."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from kubetron.cli.inputs.files import Documents, RecipeDocument
from kubetron.cli.options import UsageError
from kubetron.manifests.names import new_claim_name
from kubetron.planning.chains.links import AFTER, PARENT, Links, cycle_problem, lineage
from kubetron.planning.chains.parent import Parent, unlaunched_parent
from kubetron.planning.chains.sources import KnownClaims, is_on_a_named_claim
from kubetron.recipe.base import Json
from kubetron.recipe.limits import check_size
from kubetron.recipe.merge import merge
from kubetron.recipe.parsing import MISSING, parse_section, refuse_stray_nulls
from kubetron.recipe.pod_template import map_at
from kubetron.recipe.problems import Problem, RecipeError
from kubetron.recipe.resolve import Basis, find_basis
from kubetron.recipe.schema.spec import Recipe


@dataclass(frozen=True)
class FileChain:
    """One recipe among the others of its namespace in the files."""

    document: RecipeDocument
    documents: Documents

    @cached_property
    def _others(self) -> dict[str, RecipeDocument]:
        namespace = self.document.owner.namespace
        found = {
            each.owner.name: each for each in self.documents.recipes if each.owner.namespace == namespace
        }
        return found | {self.document.owner.name: self.document}

    @cached_property
    def _specs(self) -> dict[str, Json]:
        return {name: each.spec for name, each in self._others.items()}

    @property
    def absent_ancestor(self) -> str | None:
        """The recipe that this one's weights come from in the end, if the files do not have it."""
        first = lineage(self.document.owner.name, self._specs)[0]
        parent = Links.of(self._specs[first]).parent
        return None if parent in self._specs else parent

    def notes(self) -> list[str]:
        """What a user should know of the recipes that are named and not given."""
        name, after = self.document.owner.name, Links.of(self.document.spec).after
        notes = (
            [f"{name} waits for recipe {after}, which is not given"]
            if after not in (None, *self._specs)
            else []
        )
        if absent := self.absent_ancestor:
            notes.append(why_incomplete(self.document, absent))
        return notes

    def check_own_fields(self) -> None:
        """Raises RecipeError for what is wrong with the recipe whatever it inherits."""
        spec = self.document.spec
        check_size(spec)
        refuse_stray_nulls(Recipe, spec)
        try:
            parse_section(Recipe, merge({}, spec))
        except RecipeError as error:
            if problems := [problem for problem in error.problems if problem.message != MISSING]:
                raise RecipeError(problems) from None

    def basis(self) -> Basis:
        """What the recipe is laid over, with its parent. Raises RecipeError."""
        name = self.document.owner.name
        if problem := cycle_problem(name, self._specs):
            raise RecipeError([problem])
        parent = None
        for earlier in lineage(name, self._specs)[:-1]:
            try:
                parent = self._described(self._others[earlier], parent)
            except RecipeError:
                message = f"it inherits from {earlier}, which is not valid"
                raise RecipeError([Problem(PARENT, message, "mend that first")]) from None
        basis = find_basis(self.document.spec, self.documents.profile_of(self.document))
        return parent.keep_in(basis) if parent else basis

    def claims(self) -> KnownClaims:
        """The claims of the other recipes' folders, if this one may name a path in one."""
        by_folder = {}
        for other in (
            self._others.values() if map_at(self.document.spec, "initFrom").get("checkpoint") else ()
        ):
            with suppress(RecipeError):
                if other is not self.document:
                    found = self._described(other, Parent.kept_in(FileChain(other, self.documents).basis()))
                    by_folder[str(found.folder)] = found.claim
        return KnownClaims(by_folder)

    def _described(self, document: RecipeDocument, parent: Parent | None) -> Parent:
        profile, owner = self.documents.profile_of(document), document.owner
        return unlaunched_parent(owner, document.spec, profile, parent, new_claim_name(owner))


def why_incomplete(document: RecipeDocument, absent: str) -> str:
    return (
        f"{document.owner.name} inherits from recipe {absent}, which is not given, so it cannot be resolved"
        f" here; add that to the file: kubectl get trainingrecipe {absent} -o yaml"
    )


def refuse_without_a_cluster(documents: Documents) -> None:
    """Raises UsageError, with what to write instead, if a recipe names what only a cluster has."""
    problems = [
        f"{document.owner.name}: {problem}"
        for document in documents.recipes
        for problem in _needs_of_a_cluster(document.spec)
    ]
    if problems:
        heading = f"{documents.recipes[0].source}: this needs a cluster; here, run the recipes one at a time"
        raise UsageError("\n".join([heading, *problems]))


def _needs_of_a_cluster(spec: Json) -> list[Problem]:
    links, problems = Links.of(spec), list[Problem]()
    if links.after:
        fix = f"remove it, and run this once {links.after} has succeeded"
        problems.append(Problem(AFTER, "only the operator waits for a recipe", fix))
    if links.parent:
        fix = (
            f"write initFrom: {{checkpoint: DIR}}, where DIR is the --output of {links.parent}, and copy"
            " `model`, data.tokenizer and the settings that it would inherit from DIR/recipe.yaml"
        )
        problems.append(Problem(PARENT, "only the operator finds a recipe's folder", fix))
    for key, name in map_at(spec, "initFrom").items():
        if is_on_a_named_claim(str(name)):
            fix = "fetch it with `kubetron cp`, and give that folder"
            problems.append(Problem(f"initFrom.{key}", "only a pod can mount a claim", fix))
    return problems
