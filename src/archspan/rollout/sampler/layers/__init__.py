"""Our forms of transformers' decoder layers, for the classes that are known to compute the same.

Hidden states are [tokens, hidden]. A mixer or an MLP adds its output to the residual that it is given.
Importing a file here registers its layers.
"""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
