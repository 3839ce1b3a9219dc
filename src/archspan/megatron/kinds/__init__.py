"""The module that computes each kind in `modeling/kinds`. Importing a file here registers its builders."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
