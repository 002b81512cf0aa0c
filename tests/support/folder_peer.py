"""transformers and peft save models in all the ways that they can, and say what those folders compute."""

import peft
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification


def make(folder, family, dtype, options):
    torch.manual_seed(0)
    is_fused, has_head = options.pop("is_fused", False), options.pop("has_head", True)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options))
    for name, weight in model.named_parameters():
        weight.normal_(float("norm" in name), 0.25)
        if "shared_expert_gate" in name:
            weight.zero_()
    model.to(getattr(torch, dtype))
    (model if has_head else model.model).save_pretrained(folder, save_original_format=not is_fused)


def logits(name, ids, path):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.eval()(torch.tensor(ids)).logits.numpy().tofile(path)


def adapt(base, folder, options, ids, rows=None):
    """Save a random adapter, and return the outputs of the model that it was saved from."""
    torch.manual_seed(1)
    if options.get("task_type") == "SEQ_CLS":
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=256)
    else:
        model = AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    return model.eval()(torch.tensor(ids)).logits.tolist()


def lora_start(base, targets):
    """Return the first values of A in the first layer, by the name of each adapted matrix."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=64, target_modules=targets)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    return {
        name.split(".")[-4]: weight.tolist()
        for name, weight in model.named_parameters()
        if ".layers.0." in name and "lora_A" in name
    }


def end_tokens(name):
    return AutoModelForCausalLM.from_pretrained(name).generation_config.eos_token_id


transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
