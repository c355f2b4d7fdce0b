"""The folders that a recipe carries: modules of recipe_gen.carried, and their data."""

import json
from importlib import resources

from recipe_gen.files.output import NOTICE
from recipe_gen.model.plan import Carried


def files(carried: Carried | None, parent: str) -> dict[str, str]:
    if carried is None:
        return {}
    package = resources.files("recipe_gen.carried")
    sources = (name if "." in name else f"{name}.py" for name in ("__init__", *carried.modules))
    own = {
        name: package.joinpath(carried.name).joinpath(name).read_text("utf-8") for name in sources
    }
    # Each folder stands alone, so it gets a copy of the module that the two share.
    texts = {name: text.replace("from ..archs ", "from .archs ") for name, text in own.items()}
    texts["archs.py"] = package.joinpath("archs.py").read_text("utf-8")
    if carried.data_file:
        texts[carried.data_file] = json.dumps({"notice": NOTICE, **carried.data}, indent=2) + "\n"
    return {f"{parent}/{carried.name}/{file}": text for file, text in texts.items()}
