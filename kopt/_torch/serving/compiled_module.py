"""The class of torch.compile's result, and the global settings that decide how it is called."""

from torch._dynamo import eval_frame
from torch.nn.modules.module import Module, _has_any_global_hook

# Libraries test for this class to find the model inside, as diffusers does before it saves one.
OptimizedModule = eval_frame.OptimizedModule


def has_hooks(module: Module) -> bool:
    """Whether a call of the module runs more than its `forward`."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _has_any_global_hook())


def unusual_stance() -> str | None:
    """What `torch.compiler.set_stance` has set, if that can keep a model from its own compiled code."""
    current = eval_frame._stance
    if current.backend is not None:
        return "force_backend"
    return current.stance if current.stance in ("force_eager", "eager_on_recompile") else None
