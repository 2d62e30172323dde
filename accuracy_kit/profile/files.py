"""Find profile files, without reading them."""

from pathlib import Path

from accuracy_kit import resources
from accuracy_kit.errors import ProfileError, suggest


def available() -> dict[str, Path]:
    """Profiles by name. Those in ./profiles hide bundled ones of the same name."""
    found = [*resources.PROFILES.glob("*.toml"), *Path("profiles").glob("*.toml")]
    return dict(sorted({path.stem: path for path in found}.items()))


def find(profile: str) -> Path:
    """The file of a PROFILE argument: a TOML path, or a name."""
    path = Path(profile)
    if path.suffix == ".toml" or len(path.parts) > 1:
        if not path.is_file():
            raise ProfileError(f"the profile {profile} is not a file. Check the path, or give a profile's name.")
        return path
    known = available()
    if profile not in known:
        raise ProfileError(f"there is no profile named {profile!r}. {suggest(profile, known)}")
    return known[profile]
