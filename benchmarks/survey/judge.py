"""Compares a draft with the facts. Bounds are checked for torch alone, and functions not at all."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from benchmarks.survey import draft
from benchmarks.survey.draft import Build, Todo
from benchmarks.survey.facts import Project
from recipe_gen.errors import InputError
from recipe_gen.model import loading, requirements, toolkits
from recipe_gen.model.manifest import Manifest

VERDICTS = ("right", "incomplete", "silently wrong", "refused wrongly", "refused rightly")
# Requirements that conda-forge has, and that do no harm to any project.
_HARMLESS = (
    *("python", "python-abi3", "pip", "setuptools", "wheel", "packaging", "numpy", "pytorch"),
    *("typing[-_]extensions", "cmake", "ninja", "make", "git", "pkg-config", "sccache"),
    *("libgomp", "llvm-openmp", "__cuda", "cuda-*", "libcu*-dev", "libcu*-static", "libnv*-dev"),
    *("cudnn", "nccl", "nvtx-c"),
)


class Difference(NamedTuple):
    topic: str
    description: str
    subject: str = ""  # a TODO that mentions this covers the difference


class Judgement(NamedTuple):
    verdict: str
    reasons: list[str]  # those that no TODO covers start with !


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _missing_modules(project: Project, manifest: Manifest, build: Build) -> Iterator[Difference]:
    for name in [*project.device, *project.plain, *project.either]:
        if name not in build.modules:
            yield Difference("modules", f"lacks {name}", name)
    for name, switch in project.opt_in.items():
        if name not in map(draft.file_of, manifest.modules):
            yield Difference("modules", f"does not offer {name}", name)
        elif name in build.modules and not build.meets(switch):
            yield Difference("switches", f"lacks {switch}", name)


def _wrong_modules(project: Project, build: Build) -> Iterator[Difference]:
    known = [*project.device, *project.plain, *project.either, *project.optional, *project.opt_in]
    for name, module in build.modules.items():
        opposite_kind = project.plain if module.device_code else project.device
        if not _matches(name, known):
            yield Difference("modules", f"invents {name}", name)
        elif name in opposite_kind:
            yield Difference("modules", f"has device-code wrong for {name}", name)
        archs = build.variant.archs
        if archs and name in project.only_archs:
            expected = archs.narrowed(module.archs) if module.archs else archs
            if any(str(arch.plain) not in project.only_archs[name] for arch in expected.native):
                yield Difference("archs", f"expects too many archs in {name}", name)


def _unmet(required: Iterable[str], build: Build, packages: set[str]) -> list[str]:
    """Each is named by the first way to meet it."""
    unmet = [text for text in required if not build.meets(text, packages)]
    return [text.partition("|")[0] for text in unmet]


def _missing_settings(project: Project, build: Build) -> Iterator[Difference]:
    by_topic = {"switches": project.switches, "archs": [project.archs] if project.archs else []}
    for topic, settings in by_topic.items():
        for setting in _unmet(settings, build, build.at_build):
            name = setting.removeprefix("-D").partition("=")[0]
            yield Difference(topic, f"lacks {setting}", name)


def _requirements(project: Project, build: Build) -> Iterator[Difference]:
    at_build = [*project.tools, *project.host, *project.libraries]
    for name in _unmet(at_build, build, build.at_build):
        yield Difference("requirements", f"lacks {name} to build", name)
    for name in _unmet(project.run, build, build.at_run):
        yield Difference("requirements", f"lacks {name} to run", name)
    known = [*at_build, *project.run, *project.switches, *project.extra, *_HARMLESS]
    patterns = [pattern for requirement in known for pattern in requirement.split("|")]
    for name in sorted(build.at_build | build.at_run):
        if not _matches(name, patterns):
            yield Difference("requirements", f"misnames or invents {name}", name)


def _torch(project: Project, torch: toolkits.Torch | None) -> Iterator[Difference]:
    if (torch is None) != (project.torch is None):
        yield Difference("torch", "has links-torch wrong")
    elif torch and not requirements.admits(f"pytorch {project.torch or '*'}", torch.version):
        yield Difference("torch", f"picks torch {torch.version}, not {project.torch}")


def _variant(project: Project, manifest: Manifest, build: Build) -> Iterator[Difference]:
    yield from _torch(project, build.variant.torch)
    if build.variant.toolkit:
        yield from _missing_modules(project, manifest, build)
        yield from _wrong_modules(project, build)
        yield from _missing_settings(project, build)
        yield from _requirements(project, build)
    elif project.cpu is None or not all(_matches(name, project.cpu) for name in build.modules):
        yield Difference("cpu", "has a CPU variant that cannot be built")


def _differences(project: Project, manifest: Manifest, todos: list[Todo]) -> Iterator[Difference]:
    builds, refusals = draft.builds(manifest)
    for refusal in refusals:
        topics = draft.topics(refusal)
        if set(topics).isdisjoint(project.open):  # else it only waits for a person's answer
            topic = next((topic for topic in topics if topic != "opt-in"), "modules")
            yield Difference(topic, f"does not render ({refusal[:50]}...)")
    if project.conda and manifest.package.name not in project.conda.split("|"):
        yield Difference("name", f"is not named {project.conda}")
    if manifest.package.version != project.version:
        yield Difference("version", f"has version {manifest.package.version}", "version")
    if not any(build.variant.toolkit for build in builds):
        yield Difference("modules", "has no CUDA variant")
    for build in builds:
        yield from _variant(project, manifest, build)
    notes_downloads = len(manifest.sources) > 1 or any("downloads" in todo.topics for todo in todos)
    if project.downloads and not notes_downloads:
        yield Difference("downloads", f"misses the download of {project.downloads[0]}")


def _is_expected(project: Project, todo: Todo) -> bool:
    """Whether a right draft has this TODO too."""
    expected_topics = ["maintainers", *project.open]
    if project.downloads:
        expected_topics.append("downloads")
    return todo.main_topic in expected_topics or any(map(todo.mentions, project.unlisted))


def _covers(project: Project, todo: Todo, difference: Difference) -> bool:
    """A TODO about one requirement, or one that a right draft has too, covers nothing else."""
    if difference.subject and todo.mentions(difference.subject):
        return True
    if difference.topic == "requirements" and "requirement" not in todo.text.lower():
        return False
    return difference.topic in todo.topics and not _is_expected(project, todo)


def judge(project: Project, path: Path) -> Judgement:
    if project.refuse:
        return Judgement("silently wrong", [f"!was not refused: {project.refuse}"])
    todos = draft.todos(path.read_text(encoding="utf-8"))
    try:
        differences = list(dict.fromkeys(_differences(project, loading.load(path), todos)))
    except InputError as error:
        return Judgement("silently wrong", [f"!cannot be read: {str(error)[-80:]}"])

    silent, covered = [], []
    for difference in differences:
        if any(_covers(project, todo, difference) for todo in todos):
            covered.append(difference.description)
        else:
            silent.append(f"!{difference.description}")
    needless = dict.fromkeys(todo.main_topic for todo in todos if not _is_expected(project, todo))
    reasons = silent + covered + [f"leaves a TODO on {topic}" for topic in needless]
    if silent:
        return Judgement("silently wrong", reasons)
    return Judgement("incomplete" if reasons else "right", reasons)
