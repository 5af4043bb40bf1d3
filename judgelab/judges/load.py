"""`load_judge`: a judge from a preset, a hub id or a folder."""

import re
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from judgelab.errors import JudgelabError, hub_failure
from judgelab.judges.adapters import Part, check_adapter, has_tokenizer, head_width, merged
from judgelab.judges.black_box import FunctionJudge, find_function
from judgelab.judges.cards import device_map, is_spread, work_on
from judgelab.judges.devices import AUTO, QUANTISED, find_device, find_dtype, place
from judgelab.judges.judge import Judge
from judgelab.judges.quantised import check_quantisable, keep_packing, quantisation_of, settings_for
from judgelab.judges.reward import is_reward_model, with_score_as_logit
from judgelab.judges.served import ServedJudge
from judgelab.judges.server import Server
from judgelab.judges.template import Template, load_template
from judgelab.judges.tiny import TINY, tiny_preset, tiny_tokenizer
from judgelab.paths import DATA

PRESETS = tomllib.loads((DATA / "judges.toml").read_text(encoding="utf-8"))


def find_judge(name: str | Path) -> dict[str, str]:
    """The name, model and any template and adapter that `name` stands for. Loads nothing."""
    text = str(name).strip()
    folder = Path(name).expanduser()
    if text.lower() in PRESETS:
        return {"name": text.lower(), **PRESETS[text.lower()]}
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise JudgelabError(
                f"The folder {folder} has no config.json. Name a folder that save_pretrained "
                "wrote; for an adapter, name its base model and pass adapter=."
            )
        return {"name": folder.resolve().name, "model": str(folder)}
    if text.count("/") != 1 or text.startswith((".", "/", "~")):
        raise JudgelabError(
            f"Unknown judge {text!r}. Use a preset ({', '.join(PRESETS)}), a hub id such as "
            "owner/model, or a folder that exists. A model on a server needs --base-url, and a "
            "function --scale."
        )
    known = [key for key, p in PRESETS.items() if p["model"] == text and "adapter" not in p]
    return find_judge(known[0]) if known else {"name": text, "model": text}


def outline_judge(
    name: str | Path,
    adapter: str | Path | None,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
) -> tuple[Judge, torch.device]:
    """A judge with no weights, which can build its prompts, and the device that it would take."""
    from transformers import AutoModelForCausalLM

    spec = find_judge(name)
    if (source := spec["model"]) in TINY:
        judge = load_judge(name, adapter=adapter, device=device, dtype=dtype)
        return judge, judge.model.device
    with _explained(source):
        adapters = adapters_of(spec, adapter)
        config = _config(source, adapters)
        target, fitting, _ = place(source, config, device, dtype)
        tokenizer = _tokenizer(source, adapters)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=fitting, trust_remote_code=False)
        if is_reward_model(config):
            model.lm_head = torch.nn.Linear(1, 1)
    template = load_template(spec.get("template") or _usual_template(model, tokenizer))
    return Judge(judge_name(spec, adapter), model, tokenizer, template), target


def check_judge(name: str | Path, device: str | None = None, dtype: str | None = None) -> None:
    """Raise what `load_judge` would for a model that cannot be had, without its weights."""
    if (source := find_judge(name)["model"]) not in TINY:
        with _explained(source):
            place(source, _config(source), device, dtype)


def fetch_model(source: str) -> None:
    """Download a hub model's settings, tokenizer and one copy of its weights."""
    from huggingface_hub import snapshot_download

    if source in TINY or Path(source).is_dir():
        return
    small = ["*.json", "*.txt", "*.model", "*.jinja"]
    unwanted = ["*/*", "consolidated*"]
    with _explained(source):
        for weights in "*.safetensors", "pytorch_model*.bin":
            folder = snapshot_download(
                source, allow_patterns=[*small, weights], ignore_patterns=unwanted
            )
            if any(Path(folder).glob(weights)):
                return
        raise ValueError("it has no weights in a form that transformers reads")


def load_judge(
    name: str | Path | Callable = "pocket",
    *,
    template: str | Path | Template | None = None,
    base_url: str | None = None,
    concurrency: int = 16,
    scale: Sequence[float] | None = None,
    adapter: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    strength: float = 1.0,
    adapter_layers: Iterable[int] | None = None,
    adapter_components: Iterable[str] | None = None,
) -> Judge:
    """Load a causal language model or a reward model as a judge, with any PEFT adapter merged in.

    The default is a CUDA device if there is one, and float32, except that a model of over three
    billion parameters takes 16 bits on a GPU. `device="auto"` takes several GPUs if need be.
    A model with no preset gets the "chat" template if it has a chat format, and "plain" if not.
    `strength` scales what the adapter adds to the weights, and
    `adapter_layers` and `adapter_components` ("attn", "mlp") keep those parts alone.

    With a `base_url`, `name` is a model on that OpenAI-compatible server, which gets `concurrency`
    requests at a time. A function from a row to a score needs its `scale`, such as (1, 10).
    """
    if base_url or scale or callable(name):
        if adapter or device or dtype or strength != 1:
            raise JudgelabError("A server or a function takes no adapter, device or dtype.")
        return _black_box(name, template, base_url, concurrency, scale)
    spec = find_judge(name)
    _ = find_dtype(dtype)
    whole = adapter_layers is None and adapter_components is None
    if (strength != 1 or not whole) and not (adapter or "adapter" in spec):
        raise JudgelabError(f"{spec['name']} has no adapter to turn down. Pass adapter=.")
    wording = template or spec.get("template")
    chosen = load_template(wording) if wording else None
    adapters = adapters_of(spec, adapter)
    with _explained(source := spec["model"]), _without_widgets(source):
        model = _model(source, device, dtype, adapters)
        tokenizer = _tokenizer(source, adapters)
        count = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
        part = Part.of(count, adapter_layers, adapter_components)
        for each in adapters:
            model = merged(model, tokenizer, each, strength, part)
    if several := is_spread(model):
        work_on(model, torch.device("cuda", 0))
    if is_reward_model(model.config):
        model = with_score_as_logit(model)
    label = judge_name(spec, adapter)
    label += "" if strength == 1 else f" at strength {strength:g}"
    label += "" if part.layers is None else f" in {len(part.layers)} layers"
    label += "" if part.components is None else f" in {' and '.join(part.components) or 'nothing'}"
    chosen = chosen or load_template(_usual_template(model, tokenizer))
    recipe: dict[str, Any] = {
        "name": anywhere(name),
        "adapter": adapter and anywhere(adapter),
        "device": AUTO if several else model.device.type,
    }
    recipe |= {"dtype": quantisation_of(model) or model.dtype, "strength": strength}
    recipe |= {"adapter_layers": part.layers, "adapter_components": part.components}
    return Judge(label, model.eval().requires_grad_(False), tokenizer, chosen, recipe=recipe)


def _black_box(
    name: Any, template: Any, base_url: str | None, concurrency: int, scale: Sequence[float] | None
) -> Judge:
    if base_url and not (scale or callable(name)):
        wording = load_template(template or "chat")
        if wording.reply:
            raise JudgelabError("A judge on a server writes its score. Use a template with a cue.")
        return ServedJudge.of(Server(str(name), base_url, concurrency), wording)
    if base_url or template or not scale:
        raise JudgelabError(
            "A function needs its scale, such as scale=(1, 10), and has no template or server. "
            "A model's scale is in its template."
        )
    return FunctionJudge.of(name if callable(name) else find_function(str(name)), scale)


def anywhere(name: str | Path) -> str:
    """A folder by its whole path."""
    folder = Path(name).expanduser()
    preset = str(name).strip().lower() in PRESETS
    return str(folder.resolve() if folder.is_dir() and not preset else name)


def judge_name(spec: dict[str, str], adapter: str | Path | None) -> str:
    return f"{spec['name']}+{Path(adapter).name}" if adapter else spec["name"]


def adapters_of(spec: dict[str, Any], given: str | Path | None) -> list[str]:
    """The user's adapter, or else the preset's, which may have one more that is `planted`."""
    if given:
        check_adapter(source := str(Path(given).expanduser()))
        return [source]
    return [str(DATA / "adapters" / spec[key]) for key in ("adapter", "planted") if key in spec]


def load_base(name: str | Path, device: str, adapters: Sequence[str] = ()) -> Any:
    """A judge's model as transformers has it, with no adapter. PEFT keeps adapters in float32."""
    with _explained(source := find_judge(anywhere(name))["model"]):
        return _model(source, device, torch.bfloat16, adapters)


def _usual_template(model: Any, tokenizer: Any) -> str:
    if is_reward_model(model.config):
        return "reward-chat" if tokenizer.chat_template else "reward"
    return "chat" if tokenizer.chat_template else "plain"


def _config(source: str, adapters: Sequence[str] = ()) -> Any:
    """An adapter that brings a head of its own makes a language model a classifier."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    if any(getattr(config, key, None) for key in ("quantization_config", "quantization")):
        raise JudgelabError(
            f"{source} is quantised. Name the model that it was made from, with a dtype."
        )
    for adapter in () if is_reward_model(config) else adapters:
        if labels := head_width(adapter):
            config.architectures = ["AutoModelForSequenceClassification"]
            config.num_labels = labels
            source = adapter
    for kind in () if is_reward_model(config) else config.architectures or ():
        if re.search("Classification|Reward|QuestionAnswering", kind):
            raise JudgelabError(
                f"{source} is a {kind}, whose own head would be lost. Name a judge that writes "
                "its rating, or a decoder for sequence classification with one label."
            )
    return config


def _tokenizer(source: str, adapters: list[str]) -> Any:
    """An adapter's own, if it has one: it may add tokens or a chat format."""
    from transformers import AutoTokenizer

    source = next(filter(has_tokenizer, adapters), source)
    if source in TINY:
        return tiny_tokenizer(source)
    return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def _model(
    source: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    adapters: Sequence[str] = (),
) -> Any:
    if source in TINY and dtype in QUANTISED:  # transformers quantises only what it reads
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            tiny_preset(source).save_pretrained(folder)
            return _model(folder, device, dtype)
    if source in TINY:
        return tiny_preset(source).to(find_device(device), find_dtype(dtype))
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    config = _config(source, adapters)
    loader = AutoModelForSequenceClassification if is_reward_model(config) else AutoModelForCausalLM
    if kind := str(dtype) if dtype in QUANTISED else "":
        check_quantisable(kind, config)
    device, dtype, several = place(source, config, device, dtype)
    capped = getattr(config, "attn_logit_softcapping", None)  # the default attention ignores a cap
    model, report = loader.from_pretrained(
        source,
        config=config,
        attn_implementation="eager" if capped else None,
        dtype=dtype,
        **device_map() if several else {"device_map": device},
        **{"quantization_config": settings_for(kind, dtype)} if kind else {},
        output_loading_info=True,
        trust_remote_code=False,
    )
    if getattr(model, "peft_config", None):
        raise JudgelabError(f"{source} holds an adapter. Name its base model, and pass adapter=.")
    if is_reward_model(config) and any(map(head_width, adapters)):  # its head takes their place
        report["missing_keys"] = set(report["missing_keys"]) - {"score.weight"}
        report["unexpected_keys"] = set(report["unexpected_keys"]) - {"lm_head.weight"}
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    if report["unexpected_keys"]:
        raise ValueError(f"a language model would drop its {min(report['unexpected_keys'])}")
    keep_packing(model)
    return model


@contextmanager
def _without_widgets(source: str) -> Iterator[None]:
    """In a notebook the libraries' progress bars are widgets, which a saved copy cannot show."""
    from huggingface_hub import try_to_load_from_cache
    from transformers.utils import logging

    if source in TINY or "ipykernel" not in sys.modules or not logging.is_progress_bar_enabled():
        yield
        return
    if not (Path(source).is_dir() or try_to_load_from_cache(source, "config.json")):
        print(f"Downloading {source}. That happens once, and may take minutes.", file=sys.stderr)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.enable_progress_bar()


@contextmanager
def _explained(source: str) -> Iterator[None]:
    """Reword the libraries' errors. Our own are ValueErrors too, and pass as they are."""
    try:
        yield
    except JudgelabError:
        raise
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        told = f"Cannot load {source} ({cause}). Name a whole causal language model."
        raise JudgelabError(hub_failure(source, error) or told) from None
