from __future__ import annotations

from pytest_hftrain.checks import check
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, unexamined
from pytest_hftrain.probes.model import stray_tensors
from pytest_hftrain.setup.under_test import Setup


@check(needs=["loss_has_grad_fn"], explained_by=["gradients_reach_params"], device="cpu")
def tensors_follow_device(setup: Setup) -> Finding:
    """No tensor would be left behind on the CPU when the model is on a GPU.

    Two steps, a log and an evaluation run on the CPU while each tensor's device is followed. This
    finds a tensor made without `device=`, a constant that is not a buffer, a teacher that is never
    moved and `.numpy()` without `.cpu()`, and names the line. Where the file has a branch for CUDA,
    which may move the tensor, it is a warning. So is a second model, such as a teacher: it is often
    moved by whoever calls the factory, and else raises at the very first step.

    - weight = torch.tensor([1.0, 3.0])
    + weight = torch.tensor([1.0, 3.0], device=logits.device)
    """
    arguments = setup.training.arguments
    if arguments.device.type != "cpu":
        return skipped(f"The run is on {arguments.device} already, where such a tensor raises.")
    if arguments.use_cpu:
        return skipped("The setup asks for the CPU, or names no GPU to train on.")
    if not setup.training.devices:
        return unexamined("The loop names its device by a text, which here is that of the CPU.")
    found = stray_tensors.stray(setup)
    if found is None:
        return passed("Every tensor that meets the model would be on its device.")
    headline, fix, seen_as = _words(found)
    evidence = {"held in": found.held_by} if found.held_by else {}
    evidence |= {"made at": str(found.made_at)} if found.made_at else {}
    mild = found.may_be_moved or found.is_weight
    return failed(headline, evidence, fix=fix, seen_as=seen_as, at=found.frames, mild=mild)


def _words(found: stray_tensors.Stray) -> tuple[str, str, str]:
    if found.kind == "numpy":
        return (
            "A tensor that would be on the GPU is turned into a NumPy array without .cpu().",
            "tensor.detach().cpu().numpy()",
            '"can\'t convert cuda:0 device type tensor to numpy"',
        )
    if found.kind == "lengths":
        return (
            "pack_padded_sequence is given lengths that would be on the GPU.",
            "pass lengths.cpu()",
            "\"'lengths' argument should be a 1D CPU int64 tensor\"",
        )
    if found.is_weight:
        fix = (
            "move the module that it belongs to: .to(trainer.args.device), or make it part of the"
            " model"
        )
    elif found.held_by.startswith("model"):
        fix = "register it with self.register_buffer(...), so that it moves with the model"
    else:
        fix = "make it with device=logits.device, or move it: tensor = tensor.to(logits.device)"
    stray = f"A tensor of shape {found.shape} stays on the CPU"
    if found.kind == "indexed":
        return (
            f"{stray} and is indexed by one that would be on the GPU.",
            fix,
            '"indices should be either on cpu or on the same device as the indexed tensor"',
        )
    return (
        (
            f"{stray}, and {found.operation} needs it on the same device as the model. This runs"
            " here and crashes on a GPU."
        ),
        fix,
        '"Expected all tensors to be on the same device"',
    )
