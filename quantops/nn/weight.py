"""A layer's `weight`: a tensor that reads as the decoded values, and refuses every write."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from typing_extensions import Self

from quantops._quantized import Quantized
from quantops.nn.stored import STORED
from quantops.ops.linear import is_dtensor, linear_on_dtensors
from quantops.ops.names import Format


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "quantops.nn: the weight is quantized, and cannot be written to or trained. Make the change "
        "(such as merging an adapter) in the float model before quantize_linears, or name the layer in its "
        "skip. For a float layer, copy layer.weight.dequantize() into a torch.nn.Linear. To shard the layer, "
        "use ColwiseParallel or RowwiseParallel from quantops.distributed."
    )


def autocast(x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Casts them as autocast does for `torch.nn.functional.linear`."""
    if torch.jit.is_scripting():
        # TorchScript crashes when it is asked for autocast's state, so an empty product has to show it.
        empty = x.new_empty([0, 0], dtype=torch.float32)
        dtype = torch.mm(empty, empty).dtype
    else:
        device = "cuda" if x.is_cuda else "cpu"
        if not torch.is_autocast_enabled(device):
            return x, bias
        dtype = torch.get_autocast_dtype(device)
    if dtype == torch.float32 or x.is_meta or not x.is_floating_point() or x.dtype == torch.float64:
        return x, bias
    return x.to(dtype), None if bias is None else bias.to(dtype)


def _written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    arguments = op._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    # Collectives such as `broadcast_` show that they write only by their names.
    return pytree.tree_leaves(written or (args[:1] if op._schema.name.endswith("_") else []))


class ReadOnlyTensor(Tensor):
    """Operators get a temporary copy of its values, so a write to it or to a view of it would be lost."""

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, in an ordinary tensor of their own."""
        return self._read().to(dtype or self.dtype, copy=True)

    def _read(self) -> Tensor:
        raise NotImplementedError

    def _alias(self) -> "ReadOnlyTensor":
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, ReadOnlyTensor) for each in _written_by(op, args, kwargs)):
            refuse_write()
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            with _as_view_of(args[0]):
                return args[0]._alias()
        return _call_on_values(op, args, kwargs)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is torch.nn.functional.linear:
            return _linear(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_exporting():  # which records calls before they reach `__torch_dispatch__`
                return _call_on_values(function, args, kwargs or {})
            return function(*args, **(kwargs or {}))

    # What follows does not pass through torch's dispatcher.

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_write()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        return refuse_write() if mode else self

    def apply_(self, *args: Any) -> NoReturn:
        refuse_write()

    map_ = map2_ = apply_  # type: ignore[assignment]

    def numpy(self, *, force: bool = False) -> Any:
        array = self._read().numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("quantops.nn: the weight has no memory of its own. Use weight.dequantize().")

    data_ptr = __dlpack__

    def __format__(self, spec: str) -> str:
        return format(self._read(), spec)

    def tolist(self) -> Any:
        return self._read().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self._read()!r})"


class DecodedView(ReadOnlyTensor):
    """A slice, a transpose or another view of a `QuantizedWeight`."""

    decoded: Tensor

    def __new__(cls, decoded: Tensor) -> Self:
        if type(decoded) is Tensor:  # with real memory, which `parameter.data = view` takes over
            return Tensor._make_subclass(cls, decoded)
        return Tensor._make_wrapper_subclass(
            cls,
            decoded.shape,
            decoded.stride(),
            decoded.storage_offset(),
            dtype=decoded.dtype,
            device=decoded.device,
        )

    def __init__(self, decoded: Tensor) -> None:
        self.decoded = decoded

    def _read(self) -> Tensor:
        return self.decoded

    def _alias(self) -> "DecodedView":
        return DecodedView(self.decoded)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["decoded"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *unused: Any) -> "DecodedView":
        return DecodedView(tensors["decoded"])


class QuantizedWeight(ReadOnlyTensor):
    """The `[N, K]` matrix that a layer's codes decode to. `F.linear` multiplies by the codes themselves."""

    q: Tensor
    scale: Tensor
    global_scale: Tensor | None
    zero_point: Tensor | None
    format: Format
    group_size: int
    tile_rows: int
    _is_hf_initialized = True  # or transformers would fill it with random values after loading

    def __new__(
        cls,
        q: Tensor,
        scale: Tensor,
        global_scale: Tensor | None,
        zero_point: Tensor | None,
        format: Format,
        group_size: int,
        tile_rows: int,
        dtype: torch.dtype,
    ) -> Self:
        shape = Quantized(q, scale, format, group_size).shape
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=q.device)
        vars(self).update(q=q, scale=scale, global_scale=global_scale, zero_point=zero_point)
        vars(self).update(format=format, group_size=group_size, tile_rows=tile_rows)
        return self

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.quantized.dequantize(dtype)

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        """A decoded view, because `parameter.data = weight.data` needs a tensor with memory."""
        return self.view(self.shape)

    @property
    def quantized(self) -> Quantized:
        options = self.format, self.group_size, self.tile_rows
        return Quantized(self.q, self.scale, *options, "row", self.global_scale, self.dtype, self.zero_point)

    def _read(self) -> Tensor:
        return self.dequantize()

    def _alias(self) -> "QuantizedWeight":
        return QuantizedWeight(
            self.q, self.scale, self.global_scale, self.zero_point, *self.__tensor_flatten__()[1]
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Format, int, int, torch.dtype]]:
        names = [name for name in STORED if getattr(self, name) is not None]
        return names, (self.format, self.group_size, self.tile_rows, self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], options: Any, *unused: Any) -> "QuantizedWeight":
        return QuantizedWeight(
            tensors["q"], tensors["scale"], tensors.get("global_scale"), tensors.get("zero_point"), *options
        )


def _as_view_of(base: Tensor) -> torch.inference_mode:
    """Autograd needs a view to be an inference tensor exactly if its base is one."""
    with torch._C.DisableTorchFunctionSubclass():
        return torch.inference_mode(base.is_inference())


def _call_on_values(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Results that are views of the decoded values are read-only in turn."""
    reads: list[tuple[Tensor, Tensor]] = []

    def read(tensor: ReadOnlyTensor) -> Tensor:
        with _as_view_of(tensor):
            reads.append((tensor, tensor._read()))
        return reads[-1][1]

    def protected(result: Tensor) -> Tensor:
        for base, values in reads:
            if torch._C._is_alias_of(result, values):  # type: ignore[attr-defined]
                with _as_view_of(base):
                    return DecodedView(result)
        return result

    args, kwargs = pytree.tree_map_only(ReadOnlyTensor, read, (args, kwargs))
    results = function(*args, **kwargs)
    if torch.compiler.is_exporting() and any(values._version for _, values in reads):
        refuse_write()
    return pytree.tree_map_only(Tensor, protected, results)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x = input.dequantize() if isinstance(input, ReadOnlyTensor) else input
    bias = bias.dequantize() if isinstance(bias, ReadOnlyTensor) else bias
    if not isinstance(weight, QuantizedWeight):
        return torch.nn.functional.linear(
            x, weight._read() if isinstance(weight, DecodedView) else weight, bias
        )
    x, bias = autocast(x, bias)
    stored = weight.q, weight.scale, weight.format, weight.group_size, weight.global_scale
    if is_dtensor(weight.q):
        return linear_on_dtensors(x, *stored, bias, weight.tile_rows, weight.zero_point)
    return torch.ops.quantops.linear(x, *stored, bias, weight.tile_rows, zero_point=weight.zero_point)
