import pytest
import torch
import torch._functorch.config
import torch._inductor.config


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Torch's caches are not keyed on the library, so a cached graph could hide a changed Meta kernel."""
    torch.compiler.reset()
    with (
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield
