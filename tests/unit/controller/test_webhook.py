"""What a real API server cannot be made to show. tests/cluster has the rest."""

import asyncio
from datetime import timedelta

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from kubetron.controller.kube.cache import Cache
from kubetron.controller.settings import Settings
from kubetron.controller.webhook import validator
from kubetron.controller.webhook.certs import LIFETIME, Certificate
from tests.support.recipes import resource, tiny
from tests.unit.controller.runs import START

HOST = "kubetron.kubetron.svc"
SETTINGS = Settings("", "kubetron", "me", [], 9443, False, "json", "info", protect=["kube-system"])


def test_a_certificate_serves_its_own_host_until_its_last_year():
    certificate = Certificate.stored_in(Certificate.issue(HOST, START).data)
    assert certificate.is_valid_for(HOST, START + LIFETIME - timedelta(days=366))
    assert not certificate.is_valid_for(HOST, START + LIFETIME - timedelta(days=364))
    assert not certificate.is_valid_for("kubetron.elsewhere.svc", START)


def test_an_empty_secret_and_a_key_that_does_not_match_serve_nothing():
    one, other = Certificate.issue(HOST, START), Certificate.issue(HOST, START)
    assert not Certificate.stored_in({}).is_valid_for(HOST, START)
    assert not Certificate(one.public, other.private).is_valid_for(HOST, START)


class HungApi:
    async def list(self, *_):
        yield await asyncio.Event().wait()


def post(body, cache=None):
    async def main():
        application = web.Application()
        application.router.add_post("/", validator.Validator(HungApi(), cache or Cache(), SETTINGS).serve)
        async with TestClient(TestServer(application)) as client:
            answer = await client.post("/", json=body)
            return await answer.json() if answer.ok else answer.status

    return asyncio.run(main())


def test_a_check_that_takes_too_long_admits_with_a_warning(monkeypatch):
    monkeypatch.setattr(validator, "DEADLINE_SECONDS", 0.01)
    recipe = resource(tiny())
    recipe["metadata"] |= {"namespace": "a", "uid": "b", "generation": 1, "creationTimestamp": "2026-01-01"}
    answer = post({"kind": "AdmissionReview", "request": {"uid": "7", "object": recipe}})
    response = {"uid": "7", "allowed": True, "warnings": [validator.UNCHECKED]}
    assert answer == {"kind": "AdmissionReview", "response": response}


def test_no_recipe_is_refused_on_the_word_of_a_cache_that_is_behind(monkeypatch):
    async def refuse(*_):
        return validator.AdmissionResponse(refusal="its folder is in use")

    monkeypatch.setattr(validator, "DEADLINE_SECONDS", 0.1)
    monkeypatch.setattr(validator.Validator, "_review_recipe", refuse)
    recipe, cache = resource(tiny()), Cache()
    recipe["metadata"] |= {"namespace": "a", "uid": "b", "generation": 1, "creationTimestamp": "2026-01-01"}
    review = {"request": {"uid": "7", "object": recipe}}
    assert not post(review, cache)["response"]["allowed"]
    cache.current.clear()
    assert post(review, cache)["response"] == {"uid": "7", "allowed": True, "warnings": [validator.UNCHECKED]}


def test_what_is_no_review_is_a_bad_request():
    assert [post(body) for body in ([], {}, {"request": 3}, "text")] == [400] * 4


def test_reviews_that_were_given_up_keep_their_turns_and_a_flood_is_turned_away(monkeypatch):
    monkeypatch.setattr(validator, "DEADLINE_SECONDS", 0.05)
    recipe, started = resource(tiny()), []
    recipe["metadata"] |= {"namespace": "a", "uid": "b", "generation": 1, "creationTimestamp": "2026-01-01"}

    async def main():
        ended = asyncio.Event()

        async def review(self, resource):
            started.append(resource)
            await ended.wait()
            return validator.AdmissionResponse(refusal="checked")

        async def statuses(count):
            body = {"request": {"uid": "7", "object": recipe}}
            answers = await asyncio.gather(*(client.post("/", json=body) for _ in range(count)))
            return [
                (await each.json())["response"]["allowed"] if each.ok else each.status for each in answers
            ]

        monkeypatch.setattr(validator.Validator, "_review_recipe", review)
        application = web.Application()
        application.router.add_post("/", validator.Validator(HungApi(), Cache(), SETTINGS).serve)
        async with TestClient(TestServer(application)) as client:
            assert await statuses(6) + await statuses(6) == [True] * 12
            assert len(started) == validator.REVIEWS_AT_ONCE
            ended.set()
            monkeypatch.setattr(validator, "DEADLINE_SECONDS", 30)
            assert await statuses(6) == [False] * 6
            monkeypatch.setattr(validator, "MAX_OPEN_REQUESTS", 0)
            assert await statuses(1) == [429]

    asyncio.run(main())


def test_a_recipe_in_a_protected_namespace_is_refused():
    recipe = resource(tiny())
    recipe["metadata"] |= {
        "namespace": "kube-system",
        "uid": "b",
        "generation": 1,
        "creationTimestamp": "2026-01-01",
    }
    response = post({"request": {"uid": "7", "object": recipe}})["response"]
    assert "may write nothing in the namespace kube-system" in response["status"]["message"]
