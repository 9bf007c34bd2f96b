import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from kopt._torch.serving import inductor
from kopt._torch.serving.launch_operands import in_memory


def test_a_value_is_stored_once_when_its_strides_depend_on_a_range():
    def storing(module, inputs):
        (product,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)
        (reader,) = product.users
        with module.graph.inserting_before(reader):
            reader.replace_input_with(product, in_memory(product))
        module.recompile()
        return make_boxed_func(inductor.compile_aten(module, inputs, (), {}))

    def scores(x):
        return (x[:, None, :, None] * x[:, None, None, :]).sum(-1)

    compiled = torch.compile(scores, backend=aot_autograd(fw_compiler=storing), dynamic=True)
    for x in torch.randn(3, 5), torch.randn(4, 9):
        torch.testing.assert_close(compiled(x), scores(x))
