import json

from kubetron.recipe.launch import Launch
from tests.support.recipes import launch_of, tiny


def stored_by_an_earlier_release():
    values = json.loads(launch_of(tiny()).serialize())
    del values["recipe"]["peft"], values["recipe"]["recovery"]["gangSeconds"]
    return values


def test_an_edit_gives_an_older_image_no_field_that_it_does_not_know():
    before, edited = stored_by_an_earlier_release(), launch_of(tiny(attempt=1))
    text = edited.serialize(Launch.model_validate(before))
    assert json.loads(text)["recipe"] == before["recipe"] | {"attempt": 1}
    assert Launch.parse(text).recipe.to_json() == edited.recipe.to_json()


def test_a_new_field_that_is_set_and_a_new_image_get_the_whole_recipe():
    before = Launch.model_validate(stored_by_an_earlier_release())
    assert '"gangSeconds": 5' in launch_of(tiny(recovery={"gangSeconds": 5})).serialize(before)
    assert '"peft"' in launch_of(tiny(image="newer:2")).serialize(before)
