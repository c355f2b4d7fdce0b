"""How many compilers a build script lets run at once."""

from recipe_gen.model.plan import Plan


def gib_per_job(plan: Plan) -> int:
    """The memory to allow for each. 0 where a fast build measures that as it goes."""
    if "fast" in plan.manifest.forcing.parts:
        return 0
    return 3 if plan.manifest.links_torch else 1
