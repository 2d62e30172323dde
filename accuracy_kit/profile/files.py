"""Find the files that ship with accuracy-kit, and profiles by name, without reading them."""

from pathlib import Path

from accuracy_kit.errors import ProfileError, suggest

PACKAGE = Path(__file__).parent.parent
PASSAGE = PACKAGE / "reference" / "passage.txt"
STARTUP = PACKAGE / "launch" / "startup"

# A wheel carries the profiles and baselines inside the package; a checkout has them at its top.
_BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
PROFILES = _BUNDLED / "profiles"
BASELINES = _BUNDLED / "baselines"
PROJECT = Path("profiles")


def available() -> dict[str, Path]:
    """Profiles by name. Those in ./profiles hide bundled ones of the same name."""
    found = [*PROFILES.glob("*.toml"), *PROJECT.glob("*.toml")]
    return dict(sorted({path.stem: path for path in found}.items()))


def of_project() -> list[Path]:
    """What `run --all` runs. The bundled profiles say nothing about a project, so they are not among them."""
    found = sorted(PROJECT.glob("*.[tT][oO][mM][lL]"))
    if not found:
        raise ProfileError(
            f"--all found no profile in {PROJECT.absolute()}. Put the project's .toml files there, or name them."
        )
    return found


def name_of(profile: str) -> str:
    """What a PROFILE argument's baseline is kept under."""
    return Path(profile).stem if _is_path(profile) else profile


def _is_path(profile: str) -> bool:
    return Path(profile).suffix == ".toml" or len(Path(profile).parts) > 1


def find(profile: str) -> Path:
    """The file of a PROFILE argument: a TOML path, or a name."""
    path = Path(profile)
    if _is_path(profile):
        if not path.is_file():
            raise ProfileError(f"the profile {profile} is not a file. Check the path, or give a profile's name.")
        return path
    known = available()
    if profile not in known:
        raise ProfileError(f"there is no profile named {profile!r}. {suggest(profile, known)}")
    return known[profile]
