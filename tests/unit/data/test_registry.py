from typing import get_args

from kubetron.recipe.schema.data import Data
from kubetron.recipe.schema.model import Model
from kubetron_trainer.data_formats import FORMATS
from kubetron_trainer.families.registry import FAMILIES


def test_the_tables_have_each_family_and_format_that_a_recipe_may_name():
    assert set(FAMILIES) == set(get_args(Model.model_fields["family"].annotation))
    assert set(FORMATS) == set(get_args(Data.model_fields["format"].annotation))
