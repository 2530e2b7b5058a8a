import yaml

from tests.chart.helm import ROOT, Chart, Object


def rendered_crds(chart: Chart) -> list[Object]:
    return [document for document in chart.render() if document["kind"] == "CustomResourceDefinition"]


def test_the_release_holds_the_generated_crds_so_that_it_upgrades_them(chart: Chart) -> None:
    generated = [yaml.safe_load(path.read_text()) for path in sorted((ROOT / "crds").glob("*.yaml"))]
    assert len(generated) == 2
    assert [crd["spec"] for crd in rendered_crds(chart)] == [crd["spec"] for crd in generated]


def test_the_crds_are_kept_on_uninstall(chart: Chart) -> None:
    policies = {crd["metadata"]["annotations"]["helm.sh/resource-policy"] for crd in rendered_crds(chart)}
    assert policies == {"keep"}
