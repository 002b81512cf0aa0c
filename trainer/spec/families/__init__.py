"""The model families of transformers that podctl reads and writes.

Every other module here defines `FAMILIES`, and is found without being listed anywhere.
"""

import importlib
import pkgutil

from trainer.spec.families.family import Family, Keys


def _discover() -> list[Family]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "family")
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    families = [family for module in modules for family in module.FAMILIES]
    return sorted(families, key=lambda family: family.rank)


# An export tries the families in this order.
FAMILIES: dict[str, Family] = {family.model_type: family for family in _discover()}
PRESETS: dict[str, Keys] = {
    name: keys for family in FAMILIES.values() for name, keys in family.presets.items()
}
