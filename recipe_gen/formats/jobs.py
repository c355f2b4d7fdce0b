"""How many compilers a build script lets run at once."""

from importlib import resources

from recipe_gen.model.plan import Plan

FILE_NAME = "max-jobs.sh"


def script() -> str:
    return resources.files(__package__).joinpath("max_jobs.sh").read_text("utf-8")


def gib_per_job(plan: Plan) -> int:
    """The memory to allow for each. 0 where a fast build measures that as it goes."""
    if "fast" in plan.manifest.forcing.parts:
        return 0
    return 3 if plan.manifest.links_torch else 1
