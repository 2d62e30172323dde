"""Where the files that ship with accuracy-kit are."""

from pathlib import Path

PACKAGE = Path(__file__).parent
PASSAGE = PACKAGE / "trainer" / "passage.txt"
STARTUP = PACKAGE / "startup"

# A wheel carries the profiles and baselines inside the package; a checkout has them at its top.
_BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parent
PROFILES = _BUNDLED / "profiles"
BASELINES = _BUNDLED / "baselines"
