"""Memoize the type checking in Triton's interpreter, which takes several times as long as its arithmetic.

A builtin such as `tl.load` or `+` checks, promotes and broadcasts the types of its arguments, and then calls the
builder, which computes with NumPy. Those builder calls depend only on the argument types and the constants. So Triton
runs the first call with each signature, and later calls repeat only its builder calls.
"""

import functools
import inspect

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import interpreter_builder, interpreter_semantic

# These builtins, and the operators of `tl.tensor`, access their arguments' data only through the builder.
_MEMOIZED_BUILTIN_NAMES = {
    "abs", "arange", "broadcast_to", "cast", "dot", "exp", "exp2", "expand_dims", "fma", "full", "join", "load", "log",
    "log2", "maximum", "minimum", "permute", "program_id", "reshape", "store", "to", "trans", "umulhi", "where",
}  # fmt: skip


class _BuilderTrace:
    """A proxy for the builder that records one builtin's calls, so that they can be replayed on other inputs."""

    def __init__(self, input_handles):
        self.input_count = len(input_handles)
        self.values = list(input_handles)  # followed by the constants and the intermediate results
        self.variable_indices = {id(handle): index for index, handle in enumerate(input_handles)}
        self.steps = []

    def __getattr__(self, name):
        attribute = getattr(interpreter_builder, name)
        return functools.partial(self._record_call, attribute) if name.startswith("create_") else attribute

    def _get_index(self, value):
        if id(value) in self.variable_indices:
            return self.variable_indices[id(value)]
        self.values.append(value)
        return len(self.values) - 1

    def _record_call(self, method, *arguments):
        argument_indices = [self._get_index(argument) for argument in arguments]
        result = method(*arguments)
        if result is not None:
            self.variable_indices[id(result)] = len(self.values)
        self.steps.append((method, argument_indices, len(self.values)))
        self.values.append(result)
        return result

    def make_replay(self, result):
        """Return a function from the input handles to a tensor of the same type as `result`."""
        result_index = self._get_index(result.handle)
        result_attributes = vars(result) | {"handle": None}
        variable_indices = set(self.variable_indices.values())
        constants = [None if index in variable_indices else value for index, value in enumerate(self.values)]
        del constants[: self.input_count]
        steps = self.steps

        def replay(input_handles):
            values = input_handles + constants
            for method, argument_indices, output_index in steps:
                values[output_index] = method(*[values[index] for index in argument_indices])
            tensor = object.__new__(tl.tensor)  # the constructor would wrap each dimension in a new `constexpr`
            tensor.__dict__ = result_attributes.copy()
            tensor.handle = values[result_index]
            return tensor

        return replay


def _get_signature(values, handles):
    """Return a hashable description of `values` without the tensors' data, and append their handles to `handles`."""
    signature = []
    for value in values:
        value_type = type(value)
        if value_type is tl.tensor:
            handles.append(value.handle)
            signature.append(value.type.name)
        elif value_type is int or value is None:
            signature.append(value)
        elif value_type is tl.constexpr:
            signature.append((value_type, _get_signature([value.value], handles)))
        elif isinstance(value, (tuple, list, tl.tuple)):
            signature.append((value_type, _get_signature(value, handles)))
        else:
            signature.append((value_type, repr(value)))  # `repr` distinguishes 0.0 from -0.0
    return tuple(signature)


def _memoize_builtin(builtin):
    replays = {}

    def call_builtin(*args, _semantic=None, **kwargs):
        if interpreter_semantic.builder is not interpreter_builder:  # a trace of the calling builtin is in progress
            return builtin(*args, **kwargs, _semantic=interpreter_semantic)
        handles = []
        signature = _get_signature(args, handles)
        if kwargs:
            signature = signature, tuple(kwargs), _get_signature(kwargs.values(), handles)
        if replay := replays.get(signature):
            return replay(handles)
        trace = _BuilderTrace(handles)
        interpreter_semantic.builder = trace
        try:
            result = builtin(*args, **kwargs, _semantic=interpreter_semantic)
        finally:
            interpreter_semantic.builder = interpreter_builder
        # The trace of `x * x` would not apply to `x * y`.
        if type(result) is tl.tensor and len(set(map(id, handles))) == len(handles):
            replays[signature] = trace.make_replay(result)
        return result

    return call_builtin


def _wrap_builtin(namespace, name, builtin):
    is_tensor_operator = namespace is tl.tensor and name.startswith("__")
    if is_tensor_operator or (name in _MEMOIZED_BUILTIN_NAMES and namespace is not tl.core.tensor_descriptor_base):
        return _memoize_builtin(builtin)
    return lambda *args, _semantic=None, **kwargs: builtin(*args, **kwargs, _semantic=interpreter_semantic)


def memoize_builtins():
    """Make the interpreter install memoized builtins at each launch."""

    @functools.cache
    def wrap_builtins(namespace):
        builtins = inspect.getmembers(namespace, tl.core.is_builtin)
        return {name: _wrap_builtin(namespace, name, builtin) for name, builtin in builtins}

    def install_builtins(namespace, builder, scope):
        for name, wrapper in wrap_builtins(namespace).items():
            scope.set_attr(namespace, name, wrapper)

    get_numpy_dtype = interpreter._get_np_dtype
    numpy_dtypes = {}

    def get_cached_numpy_dtype(triton_type):
        if triton_type.name not in numpy_dtypes:
            numpy_dtypes[triton_type.name] = get_numpy_dtype(triton_type)
        return numpy_dtypes[triton_type.name]

    interpreter._patch_builtin = install_builtins
    interpreter._get_np_dtype = get_cached_numpy_dtype
