"""debian/copyright, in the machine-readable format."""

import re

from recipe_gen.files.output import NOTICE
from recipe_gen.formats.debian import control
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.runtime_package import FOLDER

_COMMON_LICENSE = re.compile(r"Apache-2\.0|CC0-1\.0|MPL-2\.0|\bL?GPL-(?:2\.1|2|3)")


def common_license_files(manifest: Manifest) -> list[str]:
    """Debian's own copies of the project's licences. A package must not repeat those texts."""
    licenses = _COMMON_LICENSE.findall(manifest.package.license)
    return [f"/usr/share/common-licenses/{name}" for name in licenses]


def text(manifest: Manifest) -> str:
    package = manifest.package
    header = {
        "Format": "https://www.debian.org/doc/packaging-manuals/copyright-format/1.0/",
        "Comment": NOTICE,
        "Upstream-Name": package.name,
        "Source": package.homepage,
    }
    license_files = common_license_files(manifest) or package.license_files
    location = ", ".join(license_files) or "the source"
    expression = re.sub(r" (AND|OR|WITH) ", lambda operator: operator[0].lower(), package.license)
    project = {
        "Files": "*",
        "Copyright": f"The {package.name} authors",
        "License": f"{expression}\n The full text is in {location}.",
    }
    runtime = {
        "Files": f"debian/{FOLDER}/*",
        "Copyright": "The recipe-gen authors",
        "License": f"Expat\n The full text is in debian/{FOLDER}/LICENSE.",
    }
    return "\n".join(control.paragraph(fields) for fields in (header, project, runtime))
