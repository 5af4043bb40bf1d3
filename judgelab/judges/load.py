"""`load_judge`: a judge from a preset, a hub id or a folder."""

import gc
import math
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from judgelab.errors import JudgelabError, is_full_disk
from judgelab.judges.judge import Judge
from judgelab.judges.template import Template, load_template
from judgelab.judges.tiny import tiny_model, tiny_tokenizer
from judgelab.paths import DATA

PRESETS = tomllib.loads((DATA / "judges.toml").read_text(encoding="utf-8"))
TINY = ("tiny", "tiny-base")
HEADROOM = 1.1
"""The least memory that a judge needs, as a multiple of its weights."""
DTYPES = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16", "float64")}


def find_judge(name: str | Path) -> dict[str, str]:
    """The name, model and any template and adapter that `name` stands for. Loads nothing."""
    text, folder = str(name).strip(), Path(name).expanduser()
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
            "owner/model, or a folder that exists."
        )
    known = [key for key, p in PRESETS.items() if p["model"] == text and "adapter" not in p]
    return find_judge(known[0]) if known else {"name": text, "model": text}


def outline_judge(
    name: str | Path, device: str | torch.device | None, dtype: str | torch.dtype | None
) -> tuple[Judge, torch.device]:
    """A judge with no weights, which can build its prompts, and the device that it would take."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    spec, target = find_judge(name), _device(device)
    if (source := spec["model"]) in TINY:
        return load_judge(name, device=device, dtype=dtype), target
    with _explained(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        fitting = _fitting_dtype(source, config, target, _dtype(dtype))
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=fitting, trust_remote_code=False)
    template = load_template(spec.get("template") or _usual_template(tokenizer))
    return Judge(spec["name"], model, tokenizer, template), target


def check_judge(name: str | Path) -> None:
    """Raise what `load_judge` would for a model that cannot be had, without its weights."""
    from transformers import AutoConfig

    source = find_judge(name)["model"]
    if source not in TINY:
        with _explained(source):
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            _fitting_dtype(source, config, _device(None), None)


def fetch_model(source: str) -> None:
    """Download a hub model's settings, tokenizer and one copy of its weights."""
    from huggingface_hub import snapshot_download

    if source in TINY or Path(source).is_dir():
        return
    small, unwanted = ["*.json", "*.txt", "*.model", "*.jinja"], ["*/*", "consolidated*"]
    with _explained(source):
        for weights in "*.safetensors", "pytorch_model*.bin":
            folder = snapshot_download(
                source, allow_patterns=[*small, weights], ignore_patterns=unwanted
            )
            if any(Path(folder).glob(weights)):
                return
        raise ValueError("it has no weights in a form that transformers reads")


def load_judge(
    name: str | Path = "pocket",
    *,
    template: str | Path | Template | None = None,
    adapter: str | Path | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    strength: float = 1.0,
    adapter_layers: Iterable[int] | None = None,
) -> Judge:
    """Load a causal language model as a judge, with any PEFT adapter merged in.

    The default is a CUDA device if there is one, and float32, except that a model of over three
    billion parameters takes 16 bits on a GPU. A model with no preset gets the "chat" template
    if it has a chat format, and "plain" if not. `strength` scales what the adapter adds to the
    weights, and `adapter_layers` switches it on in those layers alone.
    """
    spec, precision = find_judge(name), _dtype(dtype)
    layers = None if adapter_layers is None else sorted(set(adapter_layers))
    if (strength != 1 or layers is not None) and not (adapter or "adapter" in spec):
        raise JudgelabError(f"{spec['name']} has no adapter to turn down. Pass adapter=.")
    target = _device(device)
    wording = template or spec.get("template")
    chosen = load_template(wording) if wording else None
    with _explained(spec["model"]):
        model, tokenizer = _weights(spec["model"], target, precision)
    if adapter or "adapter" in spec:
        model = _merged(
            model, str(adapter or DATA / "adapters" / spec["adapter"]), strength, layers
        )
    label = spec["name"] + (f"+{Path(adapter).name}" if adapter else "")
    label += f" at strength {strength:g}" * (strength != 1)
    label += "" if layers is None else f" in {len(layers)} layers"
    chosen = chosen or load_template(_usual_template(tokenizer))
    recipe: dict[str, Any] = {
        "name": _anywhere(name),
        "adapter": adapter and _anywhere(adapter),
        "device": target.type,
    }
    recipe |= {"dtype": model.dtype, "strength": strength, "adapter_layers": layers}
    return Judge(label, model.eval().requires_grad_(False), tokenizer, chosen, recipe=recipe)


def _anywhere(name: str | Path) -> str:
    """A folder by its whole path."""
    folder, preset = Path(name).expanduser(), str(name).strip().lower() in PRESETS
    return str(folder.resolve() if folder.is_dir() and not preset else name)


def _usual_template(tokenizer: Any) -> str:
    return "chat" if tokenizer.chat_template else "plain"


def _dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
        raise JudgelabError(f"Unknown dtype {dtype!r}. Use one of {', '.join(DTYPES)}.")
    return DTYPES.get(str(dtype), dtype)


def _device(device: str | torch.device | None) -> torch.device:
    try:
        target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(0, device=target)
    except (RuntimeError, AssertionError):
        raise JudgelabError(f"PyTorch has no device {device!r} here. Use 'cpu'.") from None
    return target


def free_memory(device: torch.device) -> int:
    """The bytes that a GPU can still give, what PyTorch holds in reserve included."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(
        device
    )


def _fitting_dtype(source: str, config: Any, device: torch.device, dtype: Any) -> torch.dtype:
    """The dtype to load in. Weights that leave the device no room to work are refused."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(config, trust_remote_code=False).num_parameters()
    on_gpu = device.type == "cuda"
    half = torch.bfloat16 if "gemma" in config.model_type else torch.float16  # Gemma overflows it
    dtype = dtype or (half if on_gpu and count > 3e9 else torch.float32)
    if on_gpu:
        gc.collect()  # a judge that was let go still holds its memory
    room = free_memory(device) if on_gpu else psutil.virtual_memory().total
    if HEADROOM * count * dtype.itemsize > room:
        halved = f"dtype='{str(half).removeprefix('torch.')}', " * (HEADROOM * count * 2 <= room)
        raise JudgelabError(
            f"{source} does not fit: its weights take {count * dtype.itemsize / 1e9:.0f} GB, and "
            f"the {device.type} has {room / 1e9:.0f} GB{' free' * on_gpu}. "
            f"Use {halved}a larger GPU or a smaller judge."
        )
    return dtype


def _weights(source: str, device: torch.device, dtype: Any) -> tuple[Any, Any]:
    if source in TINY:
        return tiny_model(seed=TINY.index(source)).to(device, dtype), tiny_tokenizer()
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    dtype = _fitting_dtype(source, config, device, dtype)
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    model, report = AutoModelForCausalLM.from_pretrained(
        source, dtype=dtype, device_map=device, output_loading_info=True
    )
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    return model, tokenizer


def _merged(model: Any, adapter: str, strength: float, layers: list[int] | None) -> Any:
    import peft

    try:
        tuned = peft.PeftModel.from_pretrained(model, adapter)
    except (OSError, ValueError, RuntimeError) as error:
        raise JudgelabError(
            f"Cannot put the adapter {adapter} on this model ({str(error).splitlines()[0]}). "
            "Name a PEFT folder or hub id that was trained for it."
        ) from None
    if strength != 1 or layers is not None:
        _turn_down(tuned, strength, layers)
    # In float64 the merged weights, and so the store's keys, are the same on every processor.
    for name, parameter in tuned.named_parameters():
        if "lora_" in name and parameter.device.type == "cpu":
            parameter.data = parameter.data.double()
    return tuned.merge_and_unload()


def _turn_down(tuned: Any, strength: float, layers: list[int] | None) -> None:
    import peft

    count = tuned.config.get_text_config().num_hidden_layers
    if not math.isfinite(strength) or not set(layers or ()) <= set(range(count)):
        raise JudgelabError(f"Use a finite strength, and adapter_layers from 0 to {count - 1}.")
    settings = tuned.active_peft_config
    if settings.peft_type != "LORA" or settings.use_dora or settings.modules_to_save:
        raise JudgelabError("Only a plain LoRA adapter can be turned down. Load this one whole.")
    for name, module in tuned.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            layer = next((int(part) for part in name.split(".") if part.isdigit()), None)
            module.set_scale("default", strength * (layers is None or layer in layers))


@contextmanager
def _explained(source: str) -> Iterator[None]:
    """Reword the libraries' errors. Our own are ValueErrors too, and pass as they are."""
    try:
        yield
    except JudgelabError:
        raise
    except (OSError, ValueError) as error:
        raise JudgelabError(_explain(source, error)) from None


def _explain(source: str, error: BaseException) -> str:
    """A short message for an error that the hub client raised and transformers wrapped."""
    from huggingface_hub import errors

    causes: list[BaseException] = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)
    statuses = {getattr(getattr(c, "response", None), "status_code", None) for c in causes}

    def any_is(kind: type) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    if any(map(is_full_disk, causes)):
        return f"The disk is full, so {source} was not saved. Make room, or move HF_HOME."
    if any_is(errors.GatedRepoError):
        return (
            f"{source} is gated. Accept its terms at huggingface.co/{source}, "
            "then run `hf auth login`."
        )
    if any_is(errors.RepositoryNotFoundError) or statuses & {401, 403, 404}:
        return (
            f"huggingface.co does not give out {source}. Check the spelling; if it is private, "
            "run `hf auth login`."
        )
    if any_is(errors.LocalEntryNotFoundError) or any("Connect" in repr(c) for c in causes):
        return (
            f"Cannot reach huggingface.co to download {source}. Check the network or name a "
            "local folder; the smoke profile needs neither. Before an offline run, use "
            "judgelab fetch."
        )
    return (
        f"Cannot load {source} ({str(error).splitlines()[0]}). Name a whole causal language model."
    )
