"""What `launch doctor` says."""

from launcher.model.light import dataclass


@dataclass(frozen=True)
class Finding:
    """A line of `launch doctor`. It is a problem if it has a fix."""

    text: str
    fix: str | None = None
    breaks_jobs: bool = True
    """If not, it is only a warning."""
