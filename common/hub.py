"""Single files of a Hugging Face model, from a local directory, the cache or the hub."""

from pathlib import Path

from common.errors import UserError, is_network_error

GPT2_NAMES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


def normalize_model_name(name: str) -> str:
    """Return a directory or a full repository id, so that each model is downloaded only once."""
    if (directory := Path(name).expanduser()).is_dir():
        return str(directory)
    return f"openai-community/{name}" if name in GPT2_NAMES else name


def fetch_model_file(model_name: str, file_name: str) -> Path | None:
    """Return the local path of a directory's or repository's file, or None if it has none."""
    if (directory := Path(model_name).expanduser()).is_dir():
        return directory / file_name if (directory / file_name).is_file() else None

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository = normalize_model_name(model_name)
    try:
        # The cache comes first: it needs no network, and a resumed run sees the same weights.
        cached_path = try_to_load_from_cache(repository, file_name)
        if cached_path is not None:
            return Path(cached_path) if isinstance(cached_path, str) else None
        return Path(hf_hub_download(repository, file_name))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        cause = f"is gated: accept its terms at huggingface.co/{repository}, then `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "is not a checkpoint, a directory, or a Hugging Face model that you can read"
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        response = getattr(error.__cause__, "response", None)
        if response is not None and response.status_code == 404:  # a mirror's missing file
            return None
        cause = (
            f"is not a local path, and its {file_name} could not be fetched from Hugging Face: "
            "check the name and the network; for a gated model accept its terms and `hf auth login`"
        )
    except Exception as error:
        if not is_network_error(error):
            raise
        cause = f"could not be downloaded: {file_name} was interrupted ({error}); run again"
    raise UserError(f"'{model_name}' {cause}")
