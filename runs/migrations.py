"""Conversion of earlier releases' files to the current formats, as they are read."""

from typing import Any

from config.arms import get_arm_name
from config.schema import Config

Stored = dict[str, Any]


def upgrade_run_info(stored: Stored) -> Stored:
    """Upgrade a run's config.json, or the copy of it in a checkpoint."""
    cfg = Config.from_stored(stored["config"])
    if stored["format"] < 2:  # which stored only the commit of the latest start
        versions = {key: stored.get(key) for key in ("commit", "versions")}
        code = {"from_step": 0, "digest": None, "model_source": None} | versions
        stored = stored | {"code": [code], "predates": ["embedding_lr", "head_lr"]}
    if stored["format"] < 3:  # which identified the initial weights by their path alone
        arm = get_arm_name(cfg, pretrained=stored["arm"].startswith("pretrained_"))
        origin = None if cfg.init_from == "scratch" else {"weights": None, "step": 0, "run": None}
        stored = stored | {"arm": arm, "origin": origin}
    if stored["format"] < 4:  # which validated on the first documents
        stored = stored | {"config": stored["config"] | {"val_sampling": "leading"}}
    return stored


def extract_upload_state(stored: Stored) -> Stored:
    """Return wandb's upload state from a config.json, which held it up to format 3."""
    is_complete = stored["format"] < 3 and stored["config"]["wandb_log"]
    return {
        "run": stored.get("id"),
        "wandb_id": stored.get("wandb_id", ""),
        "cursor": stored.get("wandb_has", []),
        "is_complete": stored.get("wandb_keeps_up", is_complete),
    }


def upgrade_scores(stored: Stored, run_id: str, cfg: Config) -> Stored:
    """Upgrade stress.json. Version 1 had no `format`, and identified weights by tokens alone."""
    if "format" in stored:
        return stored
    identity = cfg.get_resume_critical_fields()
    is_same_run = all(identity.get(key, value) == value for key, value in stored["config"].items())
    scores: dict[tuple[str, str], Stored] = {}
    for tokens, values in stored["scores"].items():
        for key, value in values.items():
            condition, _, text = key.partition(" | ")
            empty = {"kind": "stress", "tokens": int(tokens), "text": text, "values": {}}
            scores.setdefault((tokens, text), empty)["values"][condition] = value
    return {"format": 2, "run": run_id if is_same_run else None, "scores": list(scores.values())}


def upgrade_graft_config(stored: Stored) -> Stored:
    """Upgrade a graft's config.json. Version 1 nested the native model's type under `stock`."""
    if "stock" not in stored:
        return stored
    native, vocab_size = stored.pop("stock"), stored["vocab_size"]
    return stored | {"stock_type": native["model_type"], "stock_vocab_size": vocab_size}


def upgrade_graft_effects(stored: Stored) -> Stored:
    """Upgrade graft.json. Version 1 had no `format`, and only one quantizer."""
    if "format" in stored:
        return stored
    for scores in (stored["before"], stored["after"]):
        names = {"w8a8": "W8A8 per tensor", "w8a8_exact_bos": "W8A8 per tensor, BOS exact"}
        scores["under"] = {new: scores.pop(old) for old, new in names.items()}
        scores["outliers"] = [x | {"token": repr(x["token"])} for x in scores["outliers"]]
    return stored | {"format": 2}
