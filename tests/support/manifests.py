import yaml

from tests.support.checkout import ROOT


def manifest(name):
    return yaml.safe_load((ROOT / "deploy" / "kubernetes" / f"{name}.yaml").read_text())
