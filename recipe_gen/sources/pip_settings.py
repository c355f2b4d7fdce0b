"""Reads pip's configuration, as pip does."""

import configparser
import os
import sys

from recipe_gen.errors import InputError


def _files() -> list[str]:
    """A later file overrides an earlier one."""
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    system = os.environ.get("XDG_CONFIG_DIRS", "/etc/xdg").split(os.pathsep)
    folders = [*(f"{name}/pip" for name in system), "/etc"]
    if not os.path.exists(chosen):  # that file takes the place of the user's
        folders += ["~/.pip", os.environ.get("XDG_CONFIG_HOME", "~/.config") + "/pip"]
    return [*(os.path.expanduser(f"{name}/pip.conf") for name in [*folders, sys.prefix]), chosen]


def setting(key: str) -> str:
    """The value of an option such as `index-url`, or "" if it is not set."""
    if value := os.environ.get("PIP_" + key.upper().replace("-", "_")):
        return value
    config = configparser.RawConfigParser()
    for file in _files():
        try:
            config.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError):
            # The parser's own message quotes a line, which may hold a password.
            raise InputError(f"{file} is not a valid configuration file of pip.") from None
    for section in ("download", "install", "global"):
        for spelling in (key, key.replace("-", "_")):
            if value := config.get(section, spelling, fallback=""):
                return value
    return ""


def is_on(key: str) -> bool:
    return setting(key).lower() in ("1", "y", "yes", "t", "true", "on")
