from __future__ import annotations

from pytest_hftrain.checks import check
from pytest_hftrain.checks.evidence import NO_GRAD_FN
from pytest_hftrain.core.finding import Finding, failed, passed
from pytest_hftrain.core.words import counted
from pytest_hftrain.probes.model import adapters
from pytest_hftrain.setup.under_test import Setup


@check()
def params_trainable(setup: Setup) -> Finding:
    """Something trains, and so does the active adapter.

    With nothing trainable the first step raises. With a frozen adapter under a trainable head it
    does not, and the adapter is saved as it was made. The cause is named: `inference_mode`,
    `prepare_model_for_kbit_training` after `get_peft_model`, or a discarded wrapper. It also fails
    on a freeze that does nothing, such as `module.requires_grad = False`.

    - model = prepare_model_for_kbit_training(get_peft_model(model, config))
    + model = get_peft_model(prepare_model_for_kbit_training(model), config)
    """
    sizes = {name: p.numel() for name, p in setup.training.model.named_parameters()}
    names = adapters.trainable_names(setup)
    trainable, total = sum(sizes.get(name, 0) for name in names), sum(sizes.values())
    peft = adapters.peft_facts(setup)
    active = [adapter for adapter in peft.active if adapter.parameters]
    evidence = {"trainable": f"{trainable:,} of {counted(total, 'parameter')}"}
    if (
        active
        and not any(names.intersection(adapter.parameters) for adapter in active)
        and not peft.switched_off
    ):
        headline, fix = _why_frozen(setup, active[0])
    elif vain := adapters.ineffective_freezes(setup):
        headline = (
            f"{vain[0][0]} is not frozen and still trains: `.{vain[0][1]} = False` only sets an"
            " attribute that torch does not read there."
        )
        fix = "call .requires_grad_(False) on it"
    elif trainable:
        return passed(f"{evidence['trainable']} train.", trainable=trainable, total=total)
    elif peft.switched_off:
        headline, fix = (
            "Nothing trains: the adapter layers are disabled.",
            "model.enable_adapter_layers()",
        )
    elif peft.wrapper_discarded:
        headline = "Nothing trains: the trainer has the frozen base model, not the PeftModel."
        fix = "model = get_peft_model(model, config), and give that to the trainer"
    elif setup.sandbox.loads.wrapped:
        headline = (
            "Nothing trains: PEFT froze the model, and its adapter has since been merged or"
            " unloaded."
        )
        fix = "call merge_and_unload() after training, or add a new adapter with get_peft_model"
    elif setup.sandbox.loads.prepared_for_kbit:
        headline = (
            "Nothing trains: prepare_model_for_kbit_training froze the model, and no adapter was"
            " added."
        )
        fix = "model = get_peft_model(model, config), after preparing it"
    else:
        headline = "Nothing trains: every parameter has requires_grad=False."
        fix = (
            "leave the part that should learn, such as the head, out of the freezing; or add an"
            " adapter"
        )
    return failed(
        headline,
        evidence,
        fix=fix,
        seen_as="" if trainable else NO_GRAD_FN,
        trainable=trainable,
        total=total,
    )


def _why_frozen(setup: Setup, adapter: adapters.Adapter) -> tuple[str, str]:
    frozen = f"The adapter {adapter.name!r} has no trainable parameter"
    if getattr(adapter.config, "inference_mode", False):
        return (
            f"{frozen}: its config has inference_mode=True.",
            (
                f"{adapter.method}(inference_mode=False); for a saved adapter,"
                " PeftModel.from_pretrained(..., is_trainable=True)"
            ),
        )
    if setup.sandbox.loads.prepared_after_wrapping:
        return (
            f"{frozen}: prepare_model_for_kbit_training ran after get_peft_model, and froze it.",
            "call prepare_model_for_kbit_training first, then get_peft_model",
        )
    return (
        f"{frozen}: requires_grad was turned off after it was added.",
        "freeze nothing after get_peft_model, which has frozen the base model already",
    )
