"""The one exception that judgelab raises for a problem its user can fix."""

import errno


class JudgelabError(ValueError):
    """A short message that names the cause and the remedy."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a stack trace."""
        return [f"{type(self).__name__}: {self}"]


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def hub_failure(source: str, error: BaseException) -> str:
    """What a library's error, and those behind it, say of a download from the hub. Or ""."""
    from huggingface_hub import errors

    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    statuses = {getattr(getattr(c, "response", None), "status_code", None) or 0 for c in causes}

    def any_is(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if any(map(is_full_disk, causes)):
        return f"The disk is full, so {source} was not saved. Make room, or move HF_HOME."
    if any_is(errors.GatedRepoError):
        return (
            f"{source} is gated. Accept its terms at huggingface.co/{source}, "
            "then run `hf auth login`."
        )
    missing = any(type(cause).__name__ == "DatasetNotFoundError" for cause in causes)
    if missing or any_is(errors.RepositoryNotFoundError) or statuses & {401, 403, 404}:
        return (
            f"huggingface.co does not give out {source}. Check the spelling; if it is private, "
            "run `hf auth login`."
        )
    if 429 in statuses:
        return f"huggingface.co limits your requests for {source}. Wait, or run `hf auth login`."
    if max(statuses) >= 500:
        return f"huggingface.co fails to serve {source} (status {max(statuses)}). Try again later."
    offline = any_is(errors.LocalEntryNotFoundError, ConnectionError)
    if offline or any("Connect" in repr(cause) for cause in causes):
        return (
            f"Cannot reach huggingface.co to download {source}. Check the network or name a "
            "local folder; the smoke profile needs neither. Before an offline run, use "
            "judgelab fetch."
        )
    return ""


class NotMeasurable(JudgelabError):
    """The rest of a notebook has nothing to measure on this judge. That is a result, too."""


class BelowTarget(JudgelabError):
    """A judge fell short: under `fail_under`, or against an earlier one. The report is written."""
