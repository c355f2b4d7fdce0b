"""recipe-gen.toml: what the user wrote, checked. docs/reference/manifest.md describes each key."""

import datetime
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from recipe_gen.model import conditions, entries
from recipe_gen.model.conditions import ALWAYS, Entry
from recipe_gen.model.entries import Check, like
from recipe_gen.model.toolkits import DEFAULT_CUDAS, DEFAULT_PYTHON
from recipe_gen.runtime import archs
from recipe_gen.urls import Url

FILE_NAME = "recipe-gen.toml"
VERSION = 1
VERSION_PATTERN = r"\w[\w.+!]*"  # of a package
MAX_FUNCTIONS, MAX_FUNCTION_TEXT = 100_000, 2**24  # in all, with each dtype filled in


def _like(pattern: str, expected: str) -> AfterValidator:
    return AfterValidator(like(pattern, expected))


def _entries(check: Check, expansion: str | None = None) -> PlainValidator:
    return PlainValidator(lambda value: entries.read(value, check, expansion))


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _url(value: Any) -> Url:
    if not isinstance(value, str):
        raise ValueError("is not text. Put it in quotes.")
    return Url(_line(value))


_WORD = r"(\w|\{backend\})+"
_text = like(r"[^\x00]*", "text with no NUL character")
_line = like(r"[^\x00-\x1f]+", "one line of text")
_flag = like(r"[^\s\x00]+", "one flag, with no space")
_dotted = like(r"\w+(\.\w+)*", "a module name like 'package._kernels'")
_spec = like(r"\w[\w .,*<>=!~|+-]*", "a conda requirement like 'numpy >=1.26'")
_name = like(r"[a-z0-9_][a-z0-9_.-]*", "a conda package name, in lower case")

Text = Annotated[str, AfterValidator(_text)]
Line = Annotated[str, AfterValidator(_line)]
PrivateUrl = Annotated[Url, PlainValidator(_url)]
PublicUrl = Annotated[str, PlainValidator(lambda value: str(_url(value)))]
Name = Annotated[str, AfterValidator(_name)]
Flag = Annotated[str, AfterValidator(_flag)]
Variable = Annotated[str, _like(r"[A-Za-z_]\w*", "the name of an environment variable")]
ArchSample = Annotated[str, _like(r"(sm_)?\d+\.?\d[ ,;]+[\w ,;.+]+", "a sample list like '80;90'")]
Reason = Annotated[str, _like(r"[^\x00-\x1f]*\w[^\x00-\x1f]*", "one line that says why")]
Part = Literal["compilers", "gpu-probes", "parallel", "fast"]
FORCING_PARTS: tuple[Part, ...] = ("compilers", "gpu-probes", "parallel")  # all but the last
# One value for every variant, or one for each CUDA version.
PerVariant = str | dict[str, str]

Condition = Annotated[Any, PlainValidator(conditions.parse), Field(alias="if")]
Conditions = Annotated[
    list[Annotated[Any, PlainValidator(conditions.parse)]], BeforeValidator(_listed)
]
Specs = Annotated[list[Entry], _entries(_spec, "jinja")]
Names = Annotated[list[Entry], _entries(_name)]
Lines = Annotated[list[Entry], _entries(_line)]
Steps = Annotated[list[Entry], _entries(_text)]
Value = Annotated[list[Entry], _entries(_text, "expand")]  # the last that holds counts


class Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        alias_generator=lambda key: key.replace("_", "-"),
        defer_build=True,
        arbitrary_types_allowed=True,
    )


class Package(Table):
    name: Name
    version: Annotated[str, _like(VERSION_PATTERN, "a version like '1.2.0', with no dash")]
    build_number: Annotated[int, Field(ge=0)] = 0
    summary: Text
    description: Text | None = None
    homepage: PublicUrl | None = None
    repository: PublicUrl | None = None
    documentation: PublicUrl | None = None
    license: Line
    license_files: list[Line] = []
    maintainers: list[Line] = []


class Source(Table):
    path: Line | None = None
    url: PrivateUrl | None = None
    sha256: Annotated[str, _like(r"[0-9a-fA-F]{64}", "64 hexadecimal digits")] | None = None
    subdirectory: Line = "."
    git: PrivateUrl | None = None
    rev: Line | None = None
    folder: Line | None = None
    file_name: Line | None = None
    patches: Lines = []
    condition: Condition = ALWAYS
    url_is_public: bool = False

    def published(self, url: Url) -> str:
        """How one of its URLs is written in a recipe."""
        return url.reveal() if self.url_is_public else str(url)

    @pydantic.model_validator(mode="after")
    def _one_origin(self) -> "Source":
        given = {key for key in ("path", "url", "sha256", "git", "rev") if getattr(self, key)}
        if given not in ({"path"}, {"path", "sha256"}, {"url", "sha256"}, {"git", "rev"}):
            raise ValueError("needs either `path`, or `url` with `sha256`, or `git` with `rev`")
        return self


class Requirements(Table):
    build: Specs = []
    host: Specs = []
    run: Specs = []
    constraints: Specs = []
    run_exports: Specs = []
    ignore_run_exports: Names = []
    ignore_run_exports_from: Names = []
    links_torch: bool = False
    cuda_libraries: list[Annotated[str, _like(r"[a-z][a-z0-9-]*", "a name like 'libcublas'")]] = []


class Build(Table):
    skip: Conditions = []
    demote: Conditions = []
    labels: Annotated[list[Entry], _entries(like(r"[a-z0-9_]+", "a word like 'mkl'"))] = []
    python: bool = True
    abi3: bool = False
    before: Steps = []
    install: Steps = []
    after: Steps = []
    cmake_args: Annotated[list[Entry], _entries(_flag, "expand")] = []
    config_settings: Annotated[
        list[Entry], _entries(like(r"[^\x00-\x1f=]+=[^\x00]*", "KEY=VALUE"), "expand")
    ] = []
    entry_points: Lines = []
    missing_libraries: Lines = []
    files: Lines = []

    @pydantic.model_validator(mode="after")
    def _fits_together(self) -> "Build":
        if self.install and self.config_settings:
            raise ValueError("has `config-settings` for pip, but `install` takes pip's place")
        if not self.python and self.abi3:
            raise ValueError("cannot be `abi3` with `python = false`")
        return self


class MainBuild(Build):
    """[build], which also has the keys that hold for every output."""

    runtime: Literal["carried", "required"] = "carried"


class Matrix(Table):
    cuda: Annotated[list[str], Field(min_length=1)] = ["none", *DEFAULT_CUDAS]
    python: Annotated[list[str], Field(min_length=1)] = [DEFAULT_PYTHON]
    platform: Annotated[list[str], Field(min_length=1), BeforeValidator(_listed)] = ["linux-64"]
    cross: Annotated[list[str], BeforeValidator(_listed)] = []
    torch: PerVariant | None = None
    archs: PerVariant | None = None
    gcc: PerVariant | None = None
    rocm_archs: str | None = None
    jetson: bool = False
    cuda_arch: bool = False
    one_job: bool = False


class Floors(Table):
    cuda: str | None = None
    arch: str | None = None
    python: str | None = None


class Switches(Table):
    all: dict[Variable, Value] = {}
    cpu: dict[Variable, Value] = {}
    cuda: dict[Variable, Value] = {}
    rocm: dict[Variable, Value] = {}
    arch_lists: dict[Variable, ArchSample] = {}
    nvcc_flags: list[Flag] = []
    cxx_flags: list[Flag] = []

    @pydantic.field_validator("all", "cuda", "rocm")
    @classmethod
    def _no_arch_lists(cls, switches: dict[str, Value]) -> dict[str, Value]:
        for name in ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "AMDGPU_TARGETS", "PYTORCH_ROCM_ARCH"):
            if name in switches:
                raise ValueError(f"sets {name}, which the recipe sets itself. Use `[matrix]`.")
        return switches


class Forcing(Table):
    parts: list[Part] = []

    @pydantic.field_validator("parts")
    @classmethod
    def _with_what_fast_needs(cls, parts: list[Part]) -> list[Part]:
        implied: list[Part] = ["compilers", "parallel"] if "fast" in parts else []
        return [*parts, *(part for part in implied if part not in parts)]


class Module(Table):
    name: Annotated[str, _like(rf"{_WORD}(\.{_WORD})*", "a module name like 'package._kernels'")]
    file: Annotated[str, _like(r"(?!/)[^\x00-\x1f]+", "a path like 'lib/libkernels.so'")] | None = (
        None
    )
    output: Name | None = None
    condition: Condition = ALWAYS
    when: Variable | None = None
    or_when: Variable | None = None
    left_out: Reason | None = None
    variants: Literal["all", "cpu", "cuda", "rocm"] = "all"
    device_code: bool = True
    uses_cuda: bool = False
    archs: str | None = None
    mixed_archs: bool = False
    dispatched: list[Line] = []
    load: Literal["import", "load_library"] = "import"
    loads_after: list[Line] = []
    functions: list[Line] = []
    dtypes: list[Line] = []

    @pydantic.field_validator("archs")
    @classmethod
    def _archs_are_readable(cls, text: str | None) -> str | None:
        if text is not None:
            archs.ArchList((), ()).narrowed(text)
        return text

    @pydantic.model_validator(mode="after")
    def _dtypes_are_used(self) -> "Module":
        if any("{dtype}" in function for function in self.functions) != bool(self.dtypes):
            raise ValueError("needs both `dtypes` and a function name with {dtype}, or neither")
        if self.or_when and not self.when:
            raise ValueError("has `or-when` and no `when`")
        return self

    def function_names(self) -> list[str]:
        return list(
            dict.fromkeys(
                function.replace("{dtype}", dtype)
                for function in self.functions
                for dtype in (self.dtypes if "{dtype}" in function else [""])
            )
        )

    def function_sizes(self) -> tuple[int, int]:
        """The number of its function names and their length, without making them."""
        dtypes, letters = len(self.dtypes), sum(map(len, self.dtypes))
        slots = [(function.count("{dtype}"), len(function)) for function in self.functions]
        return (
            sum(dtypes if count else 1 for count, _ in slots),
            sum(count * letters + length * (dtypes if count else 1) for count, length in slots),
        )


class Test(Table):
    requires: Specs = []
    imports: Annotated[list[Entry], _entries(_dotted)] = []
    commands: Annotated[list[Entry], _entries(_line, "jinja")] = []
    files: Lines = []
    source_files: Lines = []
    pip_check: bool = True


class Output(Table):
    name: Name
    prefix_variable: Variable | None = None
    requirements: Requirements = Field(default_factory=Requirements.model_construct)
    build: Build = Field(default_factory=Build.model_construct)
    test: Test = Field(default_factory=Test.model_construct)


class Debian(Table):
    maintainer: (
        Annotated[str, _like(r"[^\x00-\x1f<>,]+ <[^\s<>@]+@[^\s<>@]+>", "'Name <address>'")] | None
    ) = None
    date: datetime.date = datetime.date(2026, 1, 1)
    cuda: str | None = None
    names: dict[
        str, Annotated[str, _like(r"([a-z0-9][a-z0-9.+-]+)?", "a Debian package's name")]
    ] = {}


class Waiver(Table):
    rule: Line
    file: Line = "*"
    reason: Annotated[str, _like(r"(?s).*\S.*", "the reason why the finding is acceptable")]


class Manifest(Table):
    manifest_version: int
    package: Package
    sources: Annotated[list[Source], Field(alias="source", min_length=1), BeforeValidator(_listed)]
    requirements: Requirements = Field(default_factory=Requirements.model_construct)
    build: MainBuild = Field(default_factory=MainBuild.model_construct)
    matrix: Matrix = Field(default_factory=Matrix.model_construct)
    floors: Floors = Field(default_factory=Floors.model_construct)
    switches: Switches = Field(default_factory=Switches.model_construct)
    forcing: Forcing = Field(default_factory=Forcing.model_construct)
    modules: Annotated[list[Module], Field(min_length=1)]
    test: Test = Field(default_factory=Test.model_construct)
    outputs: list[Output] = []
    debian: Debian = Field(default_factory=Debian.model_construct)
    waivers: list[Waiver] = []

    @pydantic.field_validator("modules")
    @classmethod
    def _within_limits(cls, modules: list[Module]) -> list[Module]:
        count, length = map(sum, zip(*map(Module.function_sizes, modules), strict=True))
        if count > MAX_FUNCTIONS or length > MAX_FUNCTION_TEXT:
            raise ValueError(
                f"come to {count:,} function names of {length:,} characters with their dtypes. "
                f"The limits are {MAX_FUNCTIONS:,} and {MAX_FUNCTION_TEXT:,}."
            )
        return modules

    def every_output(self) -> list[Output]:
        """The package itself comes first."""
        own = {"requirements": self.requirements, "build": self.build, "test": self.test}
        return [Output.model_construct(None, name=self.package.name, **own), *self.outputs]

    def with_runtime(self, runtime: Literal["carried", "required"]) -> "Manifest":
        return self.model_copy(update={"build": self.build.model_copy(update={"runtime": runtime})})

    @property
    def links_torch(self) -> bool:
        return any(output.requirements.links_torch for output in self.every_output())
