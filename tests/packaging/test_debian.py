"""debian/ folders under the real dpkg-buildpackage, lintian and apt."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from support import (
    HOSTILE,
    ROOT,
    SELFTEST_PASSED,
    TINY,
    checkout,
    edit,
    needs_debian,
    recipe_gen,
    render,
    run_in,
    run_on_debian,
)

pytestmark = needs_debian("dpkg-buildpackage", "dh", "lintian", "hipcc")


def build(project, profile, *flags):
    render(project, "--format", "debian", *flags)
    run_on_debian("dpkg-buildpackage", "-us", "-uc", f"-P{profile}", cwd=project)
    run_on_debian("lintian", "--fail-on", "error", *project.parent.glob("*.changes"))
    return sorted(p for p in project.parent.glob("*.deb") if "dbgsym" not in p.name)


@pytest.mark.slow
def test_another_project_with_forcing_and_a_module_that_differs_between_variants(tmp_path):
    project = shutil.copytree(TINY, tmp_path / "tiny")
    manifest = project / "recipe-gen.toml"
    edit(manifest, '"One kernel"', json.dumps(f"One ${{misc:Depends}} {HOSTILE}"))
    edit(
        manifest,
        "[switches]",
        'rocm-archs = "gfx90a"\n[forcing]\nparts = ["compilers"]\n[switches]',
    )
    edit(manifest, "[switches]", '[switches]\nrocm = { TINY_ROCM = "1" }')
    rocm, cpu = build(project, "pkg.tiny.rocm")
    scripts = [project / "debian" / name for name in ("build-variant", "overlay", "tests/ops")]
    run_in("tools", "shellcheck", *scripts)
    description = run_on_debian("dpkg-deb", "-f", cpu, "Description").stdout
    assert description.startswith(f"One ${{misc:Depends}} {HOSTILE}\n")
    assert recipe_gen("audit", rocm, "--manifest", manifest).stdout.endswith("No findings.\n")
    preinst = run_on_debian("dpkg-deb", "-I", rocm, "preinst").stdout
    assert re.search(r"dpkg-divert .* --add .*/tiny_kernels\S*so\n", preinst)

    for package, variant, passes in [
        (cpu, "None", True),
        (cpu, "rocm", False),
        (rocm, "rocm", True),
    ]:
        run_on_debian("dpkg-deb", "-x", package, tmp_path / "root")
        path = f"PYTHONPATH={tmp_path}/root/usr/lib/python3/dist-packages"
        result = run_on_debian(path, "bash", scripts[-1], variant, check=False)
        assert ("1 of 1 modules are sound" in result.stdout) == passes == (not result.returncode)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="installs and removes Debian packages")
def test_dsops_builds_installs_and_passes_its_selftest(tmp_path):
    project = checkout(tmp_path / "dsops")
    packages = build(project, "pkg.dsops.rocm")
    assert [p.name.partition("_")[0] for p in packages] == ["python3-dsops-rocm", "python3-dsops"]
    for package in packages:
        assert recipe_gen("audit", package, "--manifest", ROOT).stdout.endswith("No findings.\n")
    try:
        run_on_debian("apt-get", "install", "-y", *packages)
        tested = run_on_debian("bash", project / "debian/tests/ops", "rocm").stdout
        assert "4 of 4 modules are sound" in tested and SELFTEST_PASSED in tested
        report = json.loads(recipe_gen("audit", packages[0], "--json").stdout)
        (library,) = (module for module in report["modules"] if "libdsops" in module["file"])
        said = run_on_debian("roc-obj-ls", Path("/", library["file"])).stdout
        listed = re.findall(r"--(gfx\w+)", said)
        assert set(library["targets"]) == set(listed) == {"gfx906", "gfx90a", "gfx1030"}
        assert len(listed) == 3 * library["fatbins"]
        assert "toolkit  ROCm" in run_on_debian("dsops", "report").stdout
        run_on_debian("apt-get", "remove", "-y", "python3-dsops-rocm")
        assert "rocm" not in run_on_debian("dsops", "report").stdout
    finally:
        run_on_debian("apt-get", "purge", "-y", "python3-dsops-rocm", "python3-dsops")
