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
    async def get(self, *_):
        await asyncio.Event().wait()


def post(body):
    async def main():
        settings = Settings("", "kubetron", "me", [], 9443, False, "json", "info")
        application = web.Application()
        application.router.add_post("/", validator.Validator(HungApi(), Cache(), settings).serve)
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


def test_what_is_no_review_is_a_bad_request():
    assert [post(body) for body in ([], {}, {"request": 3}, "text")] == [400] * 4
