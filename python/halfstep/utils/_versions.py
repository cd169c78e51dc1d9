"""Which release of a package is here."""

import importlib.metadata
import sys

from packaging.version import InvalidVersion, Version

from halfstep.errors import ArgumentError, ArgumentTypeError, UnavailableError


def parse(text: str) -> Version:
    if not isinstance(text, str):  # As a float, 2.10 is 2.1.
        raise ArgumentTypeError(f'A version must be a str such as "2.6", not {text!r}.')
    try:
        return Version(text)
    except InvalidVersion:
        raise ArgumentError(f'{text!r} is not a version such as "2.6" or "2.6.0rc1".') from None


def installed(package: str) -> Version | None:
    """The version of `package`, or None. An imported module wins over installed metadata."""
    if isinstance(text := getattr(sys.modules.get(package), "__version__", None), str):
        return parse(str(text))
    try:
        return parse(importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return None


def has_version(package: str, minimum: str, *, prereleases: bool = False) -> bool:
    """Whether `package` is installed at version `minimum` or later.

    A local suffix such as `+cu130` is ignored.

    Args:
        prereleases: let 2.6.0a0, 2.6.0rc1 and 2.6.0.dev1 count as 2.6. Otherwise they are older.
    """
    least, found = Version(parse(minimum).public), installed(package)
    if found is not None and prereleases and found.is_prerelease and not least.is_prerelease:
        found = Version(found.base_version)
    return found is not None and found >= least


def require_version(
    package: str, minimum: str, what: str = "This", *, prereleases: bool = False
) -> None:
    """Raises `UnavailableError` unless `has_version` is true.

    Args:
        what: the feature that needs the package, for the error message.
    """
    if not has_version(package, minimum, prereleases=prereleases):
        found = installed(package) or "none"
        raise UnavailableError(
            f"{what} needs {package} {minimum} or later, and {found} is installed.", name=package
        )
