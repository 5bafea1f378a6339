from pytest_hftrain.checks import check
from pytest_hftrain.core.finding import Finding, failed, passed
from pytest_hftrain.core.words import counted, listed
from pytest_hftrain.probes.export import timeline
from pytest_hftrain.probes.model import adapters
from pytest_hftrain.rehearsal import rehearsal, schedule
from pytest_hftrain.setup.under_test import Setup


@check(needs=["loss_has_grad_fn"], explained_by=["gradients_reach_params"])
def optimizer_covers_params(setup: Setup) -> Finding:
    """The optimizer holds everything that trains, also after callbacks have acted.

    One that was made before the model was loaded again, wrapped or resized steps tensors that are
    no longer in it. Layers that a callback unfreezes later are not in the Trainer's optimizer
    either, so the callbacks are played through the planned steps and epochs.

    - optimizer = AdamW(model.parameters()); model = get_peft_model(model, config)
    + model = get_peft_model(model, config); optimizer = AdamW(model.parameters())
    """
    run = rehearsal.rehearse(setup)
    seen = run.weights
    if not seen.held and not seen.foreign:
        run.require_reached("the end of its first step")
    # What changes without being held has a second optimizer, or is updated in the backward pass.
    left_out = [
        name
        for name in run.gradients.trainable
        if name in run.gradients.nonzero - seen.held - seen.changed_in_the_run
    ]
    if setup.is_loop:  # an optimizer that it makes later may have them
        left_out = [name for name in left_out if name not in timeline.of_loop(setup).optimized]
    if left_out and not seen.held:
        return failed(
            "The optimizer holds none of the model's parameters: its"
            f" {counted(seen.foreign, 'tensor')} belong to another copy of the model, so no weight"
            " changes.",
            fix="make the optimizer last, from the model that the trainer gets",
        )
    if left_out:
        is_probe = not seen.foreign and seen.held <= adapters.new_weights(setup)
        return failed(
            f"{counted(len(left_out), 'parameter')} get gradients and are not in the optimizer, so"
            " they never change.",
            {"left out": listed(left_out, 3)}
            | (
                {"stale": f"it holds {counted(seen.foreign, 'tensor')} that the model does not"}
                if seen.foreign
                else {}
            ),
            fix=(
                "make the optimizer after the last change to the model, from all that should train;"
                " give the rest requires_grad_(False)"
            ),
            mild=is_probe,
        )
    if setup.is_loop and (unfrozen := timeline.of_loop(setup).left_out):
        return failed(
            f"On its way the loop unfreezes {counted(len(unfrozen), 'parameter')} that are not in"
            " the optimizer, which was made while they were frozen. They never change.",
            {"unfrozen": listed(unfrozen, 3)},
            fix="call optimizer.add_param_group, or give it every parameter from the start",
        )
    if late := schedule.late_unfreezing(setup):
        return failed(
            f"At step {late.step:,} a callback unfreezes"
            f" {counted(len(late.parameters), 'parameter')} that are not in the optimizer, which"
            " was made while they were frozen. They never change.",
            {"callbacks": late.callback, "unfrozen": listed(late.parameters, 3)},
            fix=(
                "have the callback call optimizer.add_param_group, or give the optimizer every"
                " parameter from the start"
            ),
        )
    return passed(
        f"{seen.optimizer} holds all {counted(len(run.gradients.nonzero), 'tensor')} that get a"
        " gradient."
    )
