"""The one exception that judgelab raises for a problem its user can fix."""

import errno


class JudgelabError(ValueError):
    """A short message that names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a stack trace."""
        return [f"JudgelabError: {self}"]


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


class BelowTarget(JudgelabError):
    """A judge fell short: under `fail_under`, or against an earlier one. The report is written."""
