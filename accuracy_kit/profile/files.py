"""Find the files that ship with accuracy-kit, and profiles by name, without reading them."""

from pathlib import Path

from accuracy_kit.errors import ProfileError, suggest

PACKAGE = Path(__file__).parent.parent
PASSAGE = PACKAGE / "trainer" / "passage.txt"
STARTUP = PACKAGE / "launch" / "startup"

# A wheel carries the profiles and baselines inside the package; a checkout has them at its top.
_BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
PROFILES = _BUNDLED / "profiles"
BASELINES = _BUNDLED / "baselines"


def available() -> dict[str, Path]:
    """Profiles by name. Those in ./profiles hide bundled ones of the same name."""
    found = [*PROFILES.glob("*.toml"), *Path("profiles").glob("*.toml")]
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
